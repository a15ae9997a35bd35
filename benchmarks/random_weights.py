"""Checkpoints of random weights, made offline and with little memory. transformers gives the names and shapes."""

import json
import math
from functools import cache
from typing import NamedTuple

import numpy as np
from ml_dtypes import bfloat16

# A tensor repeats one buffer of noise. Its length is a prime above any count of rows, so no two rows start alike.
NOISE_VALUES = 2**22 - 3
# Layers add little to a token's own embedding, so experts are chosen by token, and so about evenly.
OUTPUT_GAIN = 0.05
MXFP4_BLOCK = 32  # weights that share a scale, two to a byte
MXFP4_DEVIATION = 2.93  # of its 16 levels
MXFP4_EXPONENT_BIAS = 127
STORED_TYPES = {np.dtype(bfloat16): "BF16", np.dtype(np.uint8): "U8", np.dtype(np.int32): "I32"}
INTEGER_GROUP = 128  # of AWQ and GPTQ
INTEGER_DEVIATION = 6.5  # of a random code less a random zero
WORD_CODES = 8


class Tensor(NamedTuple):
    shape: tuple[int, ...]
    pattern: np.ndarray  # is repeated to fill it

    @property
    def size_bytes(self):
        return math.prod(self.shape) * self.pattern.itemsize


def checkpoint(folder, config):
    """`config` becomes config.json. Of a model with a `text_config`, only the text model's weights are written."""
    weights = folder / "model.safetensors"
    if not weights.exists():
        _save_byte_tokenizer(folder)
        (folder / "config.json").write_text(json.dumps(config, indent=2))
        partial = weights.with_suffix(".partial")
        _save(partial, dict(_tensors(folder, config)))
        partial.rename(weights)
    return folder


def without_weights(source):
    """The text model of a folder or Hub id, on PyTorch's meta device."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.from_pretrained(source).get_text_config()
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config, dtype=torch.float32)


def _save_byte_tokenizer(folder):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: token for token, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)


def _tensors(folder, config):
    model = without_weights(folder)
    tied = model.config.tie_word_embeddings
    method = config.get("quantization_config", {}).get("quant_method")
    for name, parameter in model.state_dict().items():
        shape = tuple(parameter.shape)
        if tied and name == "lm_head.weight":
            continue
        if "text_config" in config:
            name = name.replace("model.", "model.language_model.", 1)
        if method in ("awq", "gptq") and name.endswith("_proj.weight"):
            yield from _integers(name, method, *shape)
        elif method == "mxfp4" and name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            yield from _mxfp4(name, *shape)
        else:
            yield name, Tensor(shape, _pattern(name, shape, tied))


def _pattern(name, shape, tied):
    if name.endswith("bias"):
        return _constant(0, bfloat16)
    if name.endswith("k_norm.weight"):  # Gemma 4 has nothing else to keep attention's scores small
        return _constant(shape[0] ** -0.5, bfloat16)
    if len(shape) == 1:
        return _constant(1, bfloat16)
    if "embed_tokens" in name and not tied:
        return _normal(1)
    return _normal(_deviation(name, inputs=shape[-1]))


def _deviation(name, inputs):
    writes_to_residual = any(part in name for part in (".o_proj", ".out_proj", ".down_proj"))
    return inputs**-0.5 * (OUTPUT_GAIN if writes_to_residual else 1)


def _mxfp4(name, experts, inputs, outputs):
    """As gpt-oss is published: codes, and a power of two for each block of a row."""
    blocks = (experts, outputs, inputs // MXFP4_BLOCK)
    exponent = round(math.log2(_deviation(name, inputs) / MXFP4_DEVIATION))
    yield f"{name}_blocks", Tensor((*blocks, MXFP4_BLOCK // 2), _random_bytes())
    yield f"{name}_scales", Tensor(blocks, _constant(MXFP4_EXPONENT_BIAS + exponent, np.uint8))


def _integers(name, method, outputs, inputs):
    module = name.removesuffix(".weight")
    words = _random_bytes()[: NOISE_VALUES // 4 * 4].view(np.int32)
    groups = inputs // INTEGER_GROUP
    shape = (inputs, outputs // WORD_CODES) if method == "awq" else (inputs // WORD_CODES, outputs)
    yield f"{module}.qweight", Tensor(shape, words)
    yield f"{module}.qzeros", Tensor((groups, outputs // WORD_CODES), words)
    yield (
        f"{module}.scales",
        Tensor((groups, outputs), _constant(_deviation(name, inputs) / INTEGER_DEVIATION, bfloat16)),
    )


@cache
def _constant(value, dtype):
    return np.full(NOISE_VALUES, value, dtype)


@cache
def _normal(deviation):
    return np.random.default_rng(0).normal(0, deviation, NOISE_VALUES).astype(bfloat16)


@cache
def _random_bytes():
    return np.random.default_rng(0).integers(0, 256, NOISE_VALUES, np.uint8)


def _save(path, tensors):
    """The safetensors library needs a tensor whole in memory, and Gemma 4's largest has 4.7 GB."""
    header = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, tensor in tensors.items():
        span = [offset, offset + tensor.size_bytes]
        header[name] = {"dtype": STORED_TYPES[tensor.pattern.dtype], "shape": tensor.shape, "data_offsets": span}
        offset += tensor.size_bytes
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)  # aligns the data
    random = np.random.default_rng(0)
    with path.open("wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        for tensor in tensors.values():
            pattern = np.roll(tensor.pattern, random.integers(NOISE_VALUES)).view(np.uint8)
            for written in range(0, tensor.size_bytes, len(pattern)):
                file.write(pattern[: tensor.size_bytes - written])
