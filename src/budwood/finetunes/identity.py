"""Whether an adapter was trained on the base that is served. Fitting its shapes is not enough."""

import logging
import os
import shlex
import zlib
from collections.abc import Sequence

import numpy as np

from budwood.checkpoints.locate import Source, locate
from budwood.checkpoints.names import ModelName, are_one_model, read_name
from budwood.checkpoints.peft_config import LoraConfig
from budwood.checkpoints.tensors import FLOATS, Tensors, weight_files
from budwood.decoder.family import short_name
from budwood.errors import LoadError, OtherBaseError

log = logging.getLogger("budwood")

SAMPLED_TENSORS = 64
SAMPLED_VALUES = 1024  # at most, from a tensor's first row
# A copy may have been rounded to bfloat16, or have lost its smallest values to float16.
RELATIVE_ROUNDING = 2**-7
ABSOLUTE_ROUNDING = 1e-6


class Identity:
    """Of a base as it was loaded. Nothing here downloads."""

    def __init__(self, tensors: Tensors, same_names: Sequence[str]) -> None:
        """`same_names` are those that the user has said are this model's."""
        self._source = tensors.source
        self._same_names = same_names
        self._names = _names_of(tensors.source)
        self._quantization = _quantization(tensors.source)
        floats = _float_tensors(tensors)
        scattered = sorted(floats, key=lambda name: zlib.crc32(name.encode(errors="replace")))  # over layers and kinds
        self._samples = {name: _sample(tensors, floats[name]) for name in scattered[:SAMPLED_TENSORS]}

    def check(self, config: LoraConfig) -> None:
        named = config.base_name
        served = self._source.name
        if not named or named == served:
            return
        is_same = self._is_vouched_for(named) or self._compare(named, config.base_revision)
        if is_same is False:
            shown = shlex.quote(named) if named.isprintable() else ascii(named)
            raise OtherBaseError(
                f"{config.name} was trained on {shown}, which is another model than {served}. If they are the same,"
                f" say so with --same-base {shown} (same_base= in Python)."
            )
        if is_same is None:
            log.warning("%s names the base %s. Nothing shows whether %s is that model.", config.name, named, served)
        elif not _is_folder(named, self._source):
            log.warning("%s names the base %s, and runs on %s as a copy of it.", config.name, named, served)

    def is_named_by(self, config: LoraConfig) -> bool:
        """Whether the adapter's base is known to be this one."""
        named = config.base_name
        if not named or named == self._source.name:
            return True
        return bool(self._is_vouched_for(named) or self._compare(named, config.base_revision))

    def _is_vouched_for(self, named: str) -> bool:
        name = read_name(named)
        return any(
            os.path.normpath(named) == os.path.normpath(same) or are_one_model(name, read_name(same))
            for same in self._same_names
        )

    def _compare(self, named: str, revision: str | None) -> bool | None:
        """Weights count for more than names. None where nothing can tell."""
        if _is_folder(named, self._source):
            return True
        try:
            other = locate(named, None if os.path.isdir(named) else revision, download=False)
            names = _names_of(other)
            quantization = _quantization(other)
            # Other quantisers may rescale or rotate even the tensors that they leave as floats.
            is_comparable = {quantization, self._quantization} <= {None, "bitsandbytes"}
            weights_agree = self._weights_agree(other) if is_comparable else None
        except (LoadError, OSError, ValueError, RuntimeError):  # it is not on this machine, or is no path at all
            return self._compare_names([read_name(named)])
        if weights_agree is False:
            return False
        if weights_agree and not quantization and not self._quantization:
            return True
        by_name = self._compare_names(names)  # a merged LoRA differs only in the tensors that get quantised
        return weights_agree if by_name is None else by_name

    def _compare_names(self, names: list[ModelName]) -> bool | None:
        verdicts = (are_one_model(ours, theirs) for ours in self._names for theirs in names)
        return next((verdict for verdict in verdicts if verdict is not None), None)

    def _weights_agree(self, other: Source) -> bool | None:
        """In the sampled tensors that both hold as floats. None if there are none."""
        try:
            if other.is_adapter or any(path.suffix != ".safetensors" for path in weight_files(other)):
                return None  # a name alone must not get a pickle opened
        except LoadError:  # only its small files were downloaded
            return None
        tensors = Tensors(other)
        floats = _float_tensors(tensors)
        pairs = [(ours, _sample(tensors, floats[name])) for name, ours in self._samples.items() if name in floats]
        agreed = [
            np.allclose(ours, theirs, rtol=RELATIVE_ROUNDING, atol=ABSOLUTE_ROUNDING)
            for ours, theirs in pairs
            if ours.shape == theirs.shape
        ]
        return all(agreed) if agreed else None


def _is_folder(named: str, source: Source) -> bool:
    return os.path.isdir(named) and os.path.realpath(named) == str(source.folder)


def _names_of(source: Source) -> list[ModelName]:
    """The most trusted first. A config's is the last, since a fine-tune's may name the model that it started from."""
    of_folder = read_name(str(source.folder), is_folder=True)
    if of_folder.is_hub_id:
        return [of_folder]
    names = [of_folder, read_name(source.name, is_folder=True)]
    saved_from = source.read_json("config.json").get("_name_or_path")
    return [*names, read_name(saved_from)] if isinstance(saved_from, str) else names


def _quantization(source: Source) -> str | None:
    stored = source.read_json("config.json").get("quantization_config")
    return str(stored.get("quant_method", "bitsandbytes")) if stored and isinstance(stored, dict) else None


def _float_tensors(tensors: Tensors) -> dict[str, str]:
    """From the name that any copy has for each, to its name in `tensors`. Packed 4-bit codes have one column."""
    found = {}
    for name in tensors.stored_names:
        common_name = short_name(name)
        if common_name and name.endswith((".weight", ".bias")) and tensors.dtype(name) in FLOATS:
            shape = tensors.shape(name)
            if shape and shape[-1] > 1:
                found[common_name] = name
    return found


def _sample(tensors: Tensors, name: str) -> np.ndarray:
    rows = SAMPLED_VALUES if len(tensors.shape(name)) == 1 else 1
    return tensors.read(name, slice(rows)).ravel()[:SAMPLED_VALUES].astype(np.float32)
