"""AWQ, GPTQ and compressed-tensors, against transformers and PEFT on the values that their codes stand for."""

import numpy as np
import pytest
from support import oracle
from support.edits import edit_json
from support.packers import by_compressed_tensors, by_hand

import budwood
from budwood.checkpoints.packing import read_packing
from budwood.decoder.modules import HEAD
from budwood.errors import UnsupportedError

IDS = [1, *range(7, 400, 6)]
pytestmark = pytest.mark.filterwarnings("ignore")


def check(tiny, packed, plain, held_as, kind="dora"):
    adapter = tiny.adapter(kind, plain)
    expected = oracle.logits(oracle.reference(plain, adapter), IDS)

    def typical_error(model):
        return np.median([oracle.kl(*rows) for rows in zip(expected, model.logits(IDS), strict=True)])

    with budwood.load(adapter, base=packed, quantize="none") as exact:
        assert oracle.kl(expected, exact.logits(IDS)) < 1e-7
    with budwood.load(adapter, base=packed) as small:
        assert small.base.is_fast_path and typical_error(small) < 0.005  # only its activations and KV are rounded
        patch = small.base.runner.decoder.weights.as_patch()
    matrices = [part.matrix for name, parts in patch.items() for part in parts if part.matrix and name != HEAD]
    assert {matrix.format.name for matrix in matrices} == held_as


@pytest.mark.parametrize(
    ("family", "options", "held_as"),
    [
        ("qwen2", {"method": "awq", "version": "GEMM"}, {"uint4"}),
        ("phi3", {"method": "awq", "group": 32}, {"uint4/32"}),
        ("llama", {"method": "gptq", "group": 128, "order": "shared"}, {"uint4"}),
        ("qwen2", {"method": "gptq", "group": -1, "checkpoint_format": "gptq_v2"}, {"uint4"}),
        ("llama", {"method": "gptq", "group": 32, "order": "own"}, {"uint4/32", "int8"}),
        ("llama", {"method": "gptq", "bits": 8, "symmetric": True}, {"stored int8"}),
        ("llama", {"method": "gptq", "bits": 2, "group": 16}, {"int8"}),
    ],
)
def test_awq_and_gptq(tiny, tmp_path, family, options, held_as):
    check(tiny, *by_hand(tiny.base(family), tmp_path, **options), held_as)


@pytest.mark.parametrize(("order", "held_as"), [(None, {"uint4"}), ("shared", {"uint4", "int8"})])
def test_experts(tiny, tmp_path, order, held_as):
    base = tiny.base("qwen3_moe", moe_intermediate_size=128)
    check(tiny, *by_hand(base, tmp_path, "gptq", order=order), held_as | {"float32"}, kind="experts")  # the router


@pytest.mark.parametrize(
    ("scheme", "changes", "held_as"),
    [
        ("W4A16", {"group_size": 64}, "uint4"),
        ("W4A16_ASYM", {"group_size": 32}, "uint4/32"),
        ("W8A16", {"group_size": 64, "strategy": "group"}, "stored int8"),
        ("W8A8", {}, "stored int8"),
        ("FP8", {}, "int8"),
        ("FP8_DYNAMIC", {}, "int8"),
        ("FP8_BLOCK", {"block_structure": [32, 64]}, "int8"),
    ],
)
def test_compressed_tensors(tiny, tmp_path, scheme, changes, held_as):
    check(tiny, *by_compressed_tensors(tiny.base(), tmp_path, scheme, **changes), {held_as})


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"quant_method": "gptq", "bits": 3}, "3 bits"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "awq", "version": "gemv"}, "gemv"),
        ({"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized", "config_groups": {"a": {}}}, "nvfp4"),
        ({"quant_method": "compressed-tensors", "transform_config": {"config_groups": {}}}, "transforms"),
    ],
)
def test_what_we_cannot_read_is_named(config, named):
    with pytest.raises(UnsupportedError, match=named):
        read_packing(config)


def test_wrong_choices_and_unknown_methods_are_refused_by_name(tiny, tmp_path):
    packed, plain = by_hand(tiny.base(), tmp_path, "awq")
    with budwood.load(packed, quantize="awq") as model:
        assert (model.quantize, list(model.base.sizes)) == ("awq", ["none", "awq"])
    with pytest.raises(budwood.LoadError, match="stored as awq, so it cannot run as nf4"):
        budwood.load(packed, quantize="4bit")
    with pytest.raises(budwood.LoadError, match="not stored as gptq"):
        budwood.load(plain, quantize="gptq")
    edit_json(packed / "config.json", quantization_config={"quant_method": "exl2"})
    with pytest.raises(budwood.LoadError, match="stored as exl2"):
        budwood.load(packed)
