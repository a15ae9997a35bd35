"""The tensors of a checkpoint, read a slice at a time."""

import hashlib
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from budwood import cache
from budwood.checkpoints.locate import Source
from budwood.errors import LoadError, first_line, needs_extra

FLOATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
SETTLED_SECONDS = 2  # a younger file could change again without its times changing


class Stored(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    read: Callable[[tuple[slice, ...]], np.ndarray]


class Tensors:
    def __init__(self, source: Source, rename: Callable[[str], str | None] = str) -> None:
        """`rename` gives the name that a stored tensor goes by, or None to leave it out."""
        self.source, self._paths = source, _weight_files(source)
        self._stored: dict[str, Stored] = {}
        self.stored_names: dict[str, str] = {}
        for path in self._paths:
            for stored_name, stored in (_open_pickle if path.suffix == ".bin" else _open_safetensors)(path).items():
                if (name := rename(stored_name)) is None:
                    continue
                if name in self._stored:
                    raise LoadError(f"{source.name} holds {stored_name} twice.")
                self._stored[name], self.stored_names[name] = stored, stored_name

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self._stored:
            raise LoadError(f"{self.source.name} lacks the tensor {name}.")
        return self._stored[name].shape

    def dtype(self, name: str) -> str:
        return self._stored[name].dtype

    def read(self, name: str, *slices: slice) -> np.ndarray:
        self.shape(name)
        return self._stored[name].read(slices)

    def floats(self, name: str, *slices: slice) -> np.ndarray:
        """As stored, which must be finite numbers of 16 or 32 bits."""
        self.shape(name)
        if self.dtype(name) not in FLOATS.values():
            raise LoadError(f"{self.stored_names[name]} in {self.source.name} is {self.dtype(name)}, not a float.")
        values = self.read(name, *slices)
        if not np.isfinite(values.astype(np.float32, copy=False)).all():
            raise LoadError(f"{self.stored_names[name]} in {self.source.name} holds NaN or infinity.")
        return values

    def expect(self, name: str, *shape: int) -> None:
        if self.shape(name) != shape:
            found = f"{self.stored_names[name]} in {self.source.name} has the shape {list(self.shape(name))}"
            raise LoadError(f"{found}, but the model needs {list(shape)}.")

    @cached_property
    def digest(self) -> str:
        return cache.digest(*map(file_digest, self._paths))


def file_digest(path: Path) -> bytes:
    """A hash of the content. For a large file it is remembered until the file changes."""

    def compute() -> bytes:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()

    status = path.stat()
    if status.st_size > 2**26 and time.time() - status.st_ctime > SETTLED_SECONDS:
        key = cache.digest(path.resolve(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        with suppress(LoadError):  # a read-only cache may still hold all else
            return cache.blob("digests", key, compute)
    return compute()


def _weight_files(source: Source) -> list[Path]:
    stems = ["adapter_model"] * 2 if source.is_adapter else ["model", "pytorch_model"]
    names = [f"{stems[0]}.safetensors", f"{stems[1]}.bin"]
    for name in names:
        if (source.folder / name).is_file():
            return [source.folder / name]
        if isinstance(shards := source.read_json(f"{name}.index.json").get("weight_map"), dict):
            paths = sorted({source.folder / Path(str(shard)).name for shard in shards.values()})
            if missing := [path.name for path in paths if not path.is_file()]:
                raise LoadError(f"{source.name} lacks the shard {missing[0]}.")
            return paths
    raise LoadError(f"{source.name} has no weights: {names[0]} is missing.")


def _damaged(path: Path, error: Exception) -> LoadError:
    return LoadError(f"{path} is truncated, damaged or unreadable: {first_line(error)}")


def _read_safetensors(path: Path, name: str, slices: tuple[slice, ...]) -> np.ndarray:
    try:
        with safe_open(path, "numpy") as file:  # opened anew, so that what was read does not stay mapped
            return file.get_slice(name)[slices] if slices else file.get_tensor(name)
    except (SafetensorError, OSError) as error:
        raise _damaged(path, error) from error


def _open_safetensors(path: Path) -> dict[str, Stored]:
    try:
        with safe_open(path, "numpy") as file:
            found = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            kinds = {name: (tuple(tensor.get_shape()), tensor.get_dtype()) for name, tensor in found.items()}
    except (SafetensorError, OSError) as error:
        raise _damaged(path, error) from error
    names = FLOATS | {"I8": "int8", "U8": "uint8"}
    return {
        name: Stored(shape, names.get(dtype, dtype), partial(_read_safetensors, path, name))
        for name, (shape, dtype) in kinds.items()
    }


def _open_pickle(path: Path) -> dict[str, Stored]:
    with needs_extra("torch", f"Reading {path.name}"):
        import torch
    try:
        arrays = {
            name: tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
            if tensor.dtype == torch.bfloat16
            else tensor.detach().numpy()
            for name, tensor in torch.load(path, map_location="cpu", weights_only=True, mmap=True).items()
        }
    except Exception as error:  # unpickling can raise anything
        raise LoadError(f"{path} is damaged, or holds more than tensors: {first_line(error)}") from error
    return {name: Stored(array.shape, array.dtype.name, array.__getitem__) for name, array in arrays.items()}
