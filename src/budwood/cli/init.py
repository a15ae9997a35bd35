"""`budwood init`: makes a folder ready for Inference Endpoints."""

import json
import logging
from importlib.metadata import distribution
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

import typer

from budwood.errors import BudwoodError

log = logging.getLogger("budwood")

HANDLER = b'from budwood import EndpointHandler\n\n__all__ = ["EndpointHandler"]\n'


def init(
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="The folder with the weights.")],
    recipe: Annotated[str, typer.Option(metavar="NAME|FILE", help="A built-in recipe, or a file to copy.")],
    source: Annotated[
        str | None,
        typer.Option(metavar="URL|WHEEL", help="Where the host gets budwood. By default, where this copy came from."),
    ] = None,
) -> None:
    """Write budwood.toml, handler.py and requirements.txt into FOLDER. Nothing is overwritten."""
    from budwood.api.handler import HOSTED_FOLDER
    from budwood.recipes.recipe import FILE_NAME, find_recipe, read_recipe

    read_recipe(recipe_file := find_recipe(recipe))
    files = {FILE_NAME: recipe_file.read_bytes(), "handler.py": HANDLER}
    source = source or _installed_from()
    try:
        if "://" in source:
            requirement = f"budwood @ {source}"
        else:  # the wheel travels with the weights
            name, files[name] = _wheel(Path(source))
            requirement = f"{HOSTED_FOLDER}/{name}"
        files["requirements.txt"] = f"{requirement}\n".encode()
        folder.mkdir(parents=True, exist_ok=True)
        present = {path.name.lower(): path for path in folder.iterdir()}
        if kept := [
            name for name in files if name.lower() in present and present[name.lower()].read_bytes() != files[name]
        ]:
            raise BudwoodError(f"{folder} already has its own {' and '.join(kept)}. Nothing was written.")
        for name in (name for name in files if name.lower() not in present):
            with (folder / name).open("xb") as file:
                file.write(files[name])
    except OSError as error:
        raise BudwoodError(f"Cannot use {error.filename}: {error.strerror}.") from error
    log.info("%s now has %s.", folder, ", ".join(files))


def _installed_from() -> str:
    """A git URL that others can reach, or else empty."""
    origin = json.loads(distribution("budwood").read_text("direct_url.json") or "{}")
    url = urlsplit(origin.get("url", ""))
    if "vcs_info" not in origin or url.scheme != "https":
        return ""
    return f"git+https://{url.netloc.rpartition('@')[2]}{url.path}@{origin['vcs_info']['commit_id']}"


def _wheel(path: Path) -> tuple[str, bytes]:
    from budwood.cli.wheel import own_wheel

    if not path.name:
        return own_wheel()
    if path.suffix != ".whl":
        raise BudwoodError(f"--source takes a URL such as git+https://... or a wheel, not {path}.")
    return path.name, path.read_bytes()
