"""The tensors of a checkpoint, read a slice at a time."""

from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path

import numpy as np

from budwood import cache
from budwood.checkpoints.files import OpenFile
from budwood.checkpoints.formats import Stored, open_tensors
from budwood.checkpoints.locate import Source
from budwood.errors import LoadError

FLOATS = ("float32", "float16", "bfloat16")
RECENT_TENSORS = 2  # that are kept, since threads may be in two at once


class Tensors:
    """All that it gives is from the version of the files that `digest` names. Once they change, reading fails."""

    def __init__(self, source: Source, rename: Callable[[str], str | None] = str) -> None:
        """`rename` gives the name that a stored tensor goes by, or None to leave it out."""
        self.source = source
        self.files = [OpenFile(path) for path in weight_files(source)]
        self._stored: dict[str, Stored] = {}
        self.stored_names: dict[str, str] = {}
        self._recent: dict[str, np.ndarray] = {}
        for file in self.files:
            for stored_name, stored in open_tensors(file).items():
                name = rename(stored_name)
                if name is not None:
                    self._add(name, stored_name, stored)

    def _add(self, name: str, stored_name: str, stored: Stored) -> None:
        if name in self._stored:
            raise LoadError(f"{self.source.name} holds {stored_name} twice.")
        self._stored[name] = stored
        self.stored_names[name] = stored_name

    def split(self, name: str, pieces: Mapping[str, Stored]) -> None:
        """From now on the tensor is known only by its pieces."""
        del self._stored[name]
        stored_name = self.stored_names.pop(name)
        for piece_name, piece in pieces.items():
            self._add(piece_name, stored_name, piece)

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def stored(self, name: str) -> Stored:
        if name not in self._stored:
            raise LoadError(f"{self.source.name} lacks the tensor {name}.")
        return self._stored[name]

    def shape(self, name: str) -> tuple[int, ...]:
        return self.stored(name).shape

    def dtype(self, name: str) -> str:
        return self.stored(name).dtype

    def read(self, name: str, *slices: slice) -> np.ndarray:
        return self.stored(name).read(slices)

    def kept(self, name: str) -> np.ndarray:
        """A whole tensor, for going through its columns, which would each time take a read for every row."""
        whole = self._recent.get(name)
        if whole is None:
            whole = self.read(name)
            self._recent = dict([*self._recent.items(), (name, whole)][-RECENT_TENSORS:])
        return whole

    def forget(self) -> None:
        self._recent = {}

    def floats(self, name: str, *slices: slice) -> np.ndarray:
        """As stored, which must be finite numbers of 16 or 32 bits."""
        self.expect_floats(name)
        return self.finite(name, self.read(name, *slices))

    def finite(self, name: str, values: np.ndarray) -> np.ndarray:
        """Gives back `values`, which came from that tensor."""
        if not np.isfinite(values.astype(np.float32, copy=False)).all():
            raise LoadError(f"{self.stored_names[name]} in {self.source.name} holds NaN or infinity.")
        return values

    def expect_floats(self, name: str) -> None:
        if self.dtype(name) not in FLOATS:
            found = f"{self.stored_names[name]} in {self.source.name} is {self.dtype(name)}"
            raise LoadError(f"{found}, not a float of 16 or 32 bits.")

    def expect(self, name: str, *shape: int) -> None:
        if self.shape(name) != shape:
            found = f"{self.stored_names[name]} in {self.source.name} has the shape {list(self.shape(name))}"
            raise LoadError(f"{found}, but the model needs {list(shape)}.")

    @cached_property
    def digest(self) -> str:
        return cache.digest(*(file.digest for file in self.files))

    def check(self) -> None:
        for file in self.files:
            file.check()


def weight_files(source: Source) -> list[Path]:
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
