"""FP8 and MXFP4 checkpoints, against what transformers reads from the same files."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import oracle
from support.edits import edit_json
from transformers import FineGrainedFP8Config
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import budwood

IDS = [1, *range(7, 400, 6)]
LARGEST_FP8 = 448
pytestmark = pytest.mark.filterwarnings("ignore")


def as_fp8(source, block):
    """Packed here, since the libraries that write it need a GPU. With no block, it is like Ministral 3."""
    tensors = load_file(source / "model.safetensors")
    for name in [name for name in tensors if name.endswith("proj.weight")]:
        rows, columns = tensors[name].shape
        block_rows, block_columns = block or (rows, columns)
        blocks = tensors[name].reshape(rows // block_rows, block_rows, columns // block_columns, block_columns)
        scales = blocks.abs().amax((1, 3), keepdim=True) / LARGEST_FP8
        tensors[name] = (blocks / scales).reshape(rows, columns).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = scales[:, 0, :, 0].contiguous() if block else scales.reshape(())
        if not block:
            tensors[name.replace(".weight", ".activation_scale")] = torch.tensor(0.1)
    save_file(tensors, source / "model.safetensors", {"format": "pt"})
    scheme = "dynamic" if block else "static"
    config = {"quant_method": "fp8", "weight_block_size": block, "activation_scheme": scheme}
    edit_json(source / "config.json", quantization_config=config)
    return source


@pytest.mark.parametrize(("family", "block"), [("ministral3", None), ("qwen3_5_text", [4, 16]), ("qwen3_moe", [4, 4])])
def test_fp8(tiny, tmp_path, family, block):
    folder = as_fp8(tiny.copy(tiny.base(family), tmp_path / "model"), block)
    reference = oracle.reference(folder, quantization_config=FineGrainedFP8Config(dequantize=True))
    expected = oracle.logits(reference, IDS)
    assert oracle.kl(oracle.logits(oracle.reference(tiny.base(family)), IDS), expected) > 1e-4
    with budwood.load(folder, quantize="none") as exact, budwood.load(folder) as small:
        assert oracle.kl(expected, exact.logits(IDS)) < 1e-7
        assert small.base.is_fast_path and small.quantize == "int8"
        assert oracle.kl(expected, small.logits(IDS)) < 0.02


@pytest.fixture
def mxfp4(tiny, tmp_path):
    """gpt-oss with random codes, and the same with the floats that transformers makes of them."""
    packed, plain = (tiny.copy(tiny.base("gpt_oss"), tmp_path / name) for name in ("packed", "plain"))
    packed_tensors, plain_tensors = (load_file(folder / "model.safetensors") for folder in (packed, plain))
    torch.manual_seed(0)
    for name in [name for name in plain_tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = packed_tensors.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
        packed_tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        plain_tensors[name] = convert_moe_packed_tensors(blocks, scales).float().contiguous()
    save_file(packed_tensors, packed / "model.safetensors", {"format": "pt"})
    save_file(plain_tensors, plain / "model.safetensors", {"format": "pt"})
    edit_json(packed / "config.json", quantization_config={"quant_method": "mxfp4"})
    return packed, plain


def test_mxfp4_stays_as_stored(tiny, mxfp4):
    packed, plain = mxfp4
    adapter = tiny.adapter("experts", plain)
    expected = oracle.logits(oracle.reference(plain, adapter), IDS)

    def typical_error(model):
        """A near tie between experts may fall the other way, so a mean would say little."""
        return np.median([oracle.kl(*rows) for rows in zip(expected, model.logits(IDS), strict=True)])

    with budwood.load(adapter, base=packed, quantize="none") as exact:
        assert oracle.kl(expected, exact.logits(IDS)) < 1e-7
    with budwood.load(adapter, base=packed) as small, budwood.load(adapter, quantize="int8") as all_int8:
        assert typical_error(small) < typical_error(all_int8)
        [gate, _] = small.base.runner.decoder.weights.as_patch()["layers.0.mlp.experts.gate_up_proj"]
    assert (gate.matrix.format.name, gate.matrix.packed.nbytes) == ("mxfp4", 6 * 128 * 128 * 4.25 / 8)


def test_an_mxfp4_scale_that_is_no_number_is_refused(mxfp4):
    path = mxfp4[0] / "model.safetensors"
    tensors = load_file(path)
    tensors["model.layers.1.mlp.experts.down_proj_scales"][2, 3, 1] = 255
    save_file(tensors, path)
    with pytest.raises(budwood.LoadError, match=r"down_proj_scales in .* holds NaN"):
        budwood.load(path.parent)
