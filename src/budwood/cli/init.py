"""`budwood init`: makes a folder ready for Inference Endpoints."""

import json
import logging
from importlib.metadata import distribution
from importlib.resources import files as package_files
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

import typer

from budwood.cli.wheel import Wheel, own_wheel
from budwood.errors import BudwoodError

log = logging.getLogger("budwood")

# Written though it is empty, so that an upload replaces any earlier one.
REQUIREMENTS = (
    b"# The host installs this file into its own environment, where newer packages would break it.\n"
    b"# Keep it empty. handler.py installs budwood into a private one.\n"
)


def init(
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="The folder with the weights.")],
    recipe: Annotated[str, typer.Option(metavar="NAME|FILE", help="A built-in recipe, or a file to copy.")],
    source: Annotated[
        str | None,
        typer.Option(metavar="URL|WHEEL", help="Where the host gets budwood. By default, where this copy came from."),
    ] = None,
) -> None:
    """Write budwood.toml, handler.py and requirements.txt into FOLDER. Nothing is overwritten."""
    from budwood.recipes.recipe import FILE_NAME, find_recipe, read_recipe

    recipe_file = find_recipe(recipe)
    read_recipe(recipe_file)  # a faulty one is refused here, and not on the host
    source = source or _installed_from()
    try:
        files = {FILE_NAME: recipe_file.read_bytes(), "requirements.txt": REQUIREMENTS}
        if source and "://" in source:
            files["handler.py"] = _handler(source)
        else:  # the wheel travels with the weights
            wheel = _read_wheel(Path(source)) if source else own_wheel()
            files["handler.py"] = _handler(wheel.name)
            files[wheel.name] = wheel.content
        _write_new(folder, files)
    except OSError as error:
        raise BudwoodError(f"Cannot use {error.filename}: {error.strerror}.") from error
    log.info("%s now has %s.", folder, ", ".join(files))


def _installed_from() -> str | None:
    """The git URL of this copy, if others can reach it."""
    origin = json.loads(distribution("budwood").read_text("direct_url.json") or "{}")
    url = urlsplit(origin.get("url", ""))
    if "vcs_info" not in origin or url.scheme != "https":
        return None
    _credentials, _, host = url.netloc.rpartition("@")
    return f"git+https://{host}{url.path}@{origin['vcs_info']['commit_id']}"


def _read_wheel(path: Path) -> Wheel:
    if path.suffix != ".whl":
        raise BudwoodError(f"--source takes a URL such as git+https://... or a wheel, not {path}.")
    return Wheel(path.name, path.read_bytes())


def _handler(source: str) -> bytes:
    template = package_files("budwood.hosting").joinpath("handler.py").read_text("utf-8")
    return template.replace('SOURCE = ""', f"SOURCE = {source!r}", 1).encode()


def _write_new(folder: Path, files: dict[str, bytes]) -> None:
    """Writes those that are missing, unless one is there with other content."""
    folder.mkdir(parents=True, exist_ok=True)
    present = {path.name.lower(): path for path in folder.iterdir()}
    missing = [name for name in files if name.lower() not in present]
    different = [name for name in files if name not in missing and present[name.lower()].read_bytes() != files[name]]
    if different:
        raise BudwoodError(
            f"{folder} already has its own {' and '.join(different)}. Nothing was written."
            " Move away what you want replaced."
        )
    for name in missing:
        with (folder / name).open("xb") as file:
            file.write(files[name])
