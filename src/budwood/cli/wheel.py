"""The running copy of budwood as a wheel, for a host that has no other way to get it."""

import base64
import hashlib
import io
import zipfile
from importlib.metadata import distribution
from pathlib import Path
from typing import NamedTuple

import budwood


class Wheel(NamedTuple):
    name: str  # of its file
    content: bytes


def own_wheel() -> Wheel:
    """The same bytes each time."""
    package = Path(budwood.__file__).parent
    stem = f"budwood-{budwood.__version__}"
    paths = sorted(path for path in package.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    files = {path.relative_to(package.parent).as_posix(): path.read_bytes() for path in paths}
    for name in ("METADATA", "WHEEL", "entry_points.txt"):
        files[f"{stem}.dist-info/{name}"] = (distribution("budwood").read_text(name) or "").encode()

    record_name = f"{stem}.dist-info/RECORD"
    record = [_record_line(name, data) for name, data in files.items()]
    files[record_name] = "".join([*record, f"{record_name},,\n"]).encode()

    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, data in files.items():
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    return Wheel(f"{stem}-py3-none-any.whl", content.getvalue())


def _record_line(name: str, data: bytes) -> str:
    digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
    return f"{name},sha256={digest},{len(data)}\n"
