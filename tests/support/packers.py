"""Quantised copies of a tiny model. Each function also gives a plain copy with the values that the codes stand for."""

import shutil

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from support.edits import edit_json


def _copies(source, folder):
    return (shutil.copytree(source, folder / name) for name in ("packed", "plain"))


def words(codes, bits):
    """Along the last axis, from the lowest bits up."""
    grouped = codes.long().reshape(len(codes), -1, 32 // bits)
    return (grouped << torch.arange(0, 32, bits)).sum(-1).int()


def rounded(weight, group_numbers, bits, is_symmetric=False):
    """Codes [outputs, inputs], and zeros and scales [outputs, groups]."""
    groups = [weight[:, group_numbers == number] for number in range(group_numbers.max() + 1)]
    low, high = (torch.stack([extreme(group, dim=1) for group in groups], 1) for extreme in (torch.amin, torch.amax))
    if is_symmetric:
        high = torch.maximum(high, -low)
        low = -high
    scales = ((high - low) / (2**bits - 1)).half()
    zeros = torch.full_like(low, 2 ** (bits - 1)) if is_symmetric else (-low / scales).round().clamp(0, 2**bits - 1)
    codes = (weight / scales[:, group_numbers] + zeros[:, group_numbers]).round().clamp(0, 2**bits - 1)
    return codes, zeros, scales


def gptq_tensors(codes, zeros, scales, bits, is_version_1=True):
    """As GPTQModel writes the first version, by taking one from every place of a word at once."""
    ones = words(torch.ones(1, 32 // bits), bits) if is_version_1 else 0
    return {"qweight": words(codes, bits).T, "qzeros": words(zeros.T, bits) - ones, "scales": scales.T}


def awq_tensors(codes, zeros, scales):
    def interleaved(values):
        return words(values.T.reshape(values.shape[1], -1, 8)[:, :, [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    return {"qweight": interleaved(codes), "qzeros": interleaved(zeros), "scales": scales.T}


def by_hand(source, folder, method, group=64, bits=4, order=None, symmetric=False, **config):
    """`order` is None, "shared" for one among matrices of one width, as with a common input, or "own"."""
    packed, plain = _copies(source, folder)
    packed_tensors, plain_tensors = (load_file(one / "model.safetensors") for one in (packed, plain))
    for place, name in enumerate([name for name in plain_tensors if name.endswith("proj.weight")]):
        weight = packed_tensors.pop(name)
        inputs = weight.shape[1]
        numbers = torch.arange(inputs) // (group if group > 0 else inputs)
        if order:
            torch.manual_seed(place if order == "own" else 0)
            numbers = numbers[torch.randperm(inputs)]
        codes, zeros, scales = rounded(weight, numbers, bits, symmetric)
        plain_tensors[name] = ((codes - zeros[:, numbers]) * scales[:, numbers]).half().float()
        if method == "awq":
            stored = awq_tensors(codes, zeros, scales)
        else:
            stored = gptq_tensors(codes, zeros, scales, bits, config.get("checkpoint_format") != "gptq_v2")
            stored |= {"g_idx": numbers.int()}
            if name.replace(".weight", ".bias") not in plain_tensors:
                stored["bias"] = torch.zeros(len(weight)).half()
        packed_tensors |= {name.replace("weight", role): tensor.contiguous() for role, tensor in stored.items()}
    save_file(packed_tensors, packed / "model.safetensors", {"format": "pt"})
    save_file(plain_tensors, plain / "model.safetensors", {"format": "pt"})
    described = {"quant_method": method, "bits": bits, "group_size": group, **config}
    edit_json(packed / "config.json", quantization_config=described)
    return packed, plain


def by_compressed_tensors(source, folder, scheme, **changes):
    """The library rounds, packs and saves it, and then reads it back."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams

    packed, plain = _copies(source, folder)
    model = AutoModelForCausalLM.from_pretrained(source)
    chosen = preset_name_to_scheme(scheme, ["Linear"])
    chosen.weights = type(chosen.weights)(**chosen.weights.model_dump() | changes)
    apply_quantization_config(model, QuantizationConfig(config_groups={"all": chosen}, ignore=["lm_head"]))
    linears = {name: module for name, module in model.named_modules() if hasattr(module, "weight_scale")}
    for module in linears.values():
        rows, columns = (*module.weight_scale.shape, 1)[:2]
        blocks = module.weight.data.reshape(rows, len(module.weight) // rows, columns, -1)
        scales, zeros = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), chosen.weights)
        module.weight_scale.data.copy_(scales.reshape(module.weight_scale.shape))
        if hasattr(module, "weight_zero_point"):
            module.weight_zero_point.data.copy_(zeros.reshape(module.weight_scale.shape))
        if hasattr(module, "input_scale"):
            module.input_scale.data.fill_(0.1)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(packed)
    compressor.update_config(packed)
    compressor.decompress_model(model)
    tensors = load_file(plain / "model.safetensors")
    tensors |= {f"{name}.weight": module.weight.data.float().contiguous() for name, module in linears.items()}
    save_file(tensors, plain / "model.safetensors", {"format": "pt"})
    return packed, plain
