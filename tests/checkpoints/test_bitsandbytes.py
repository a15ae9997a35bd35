import bitsandbytes.functional as bnb
import numpy as np
import pytest
import torch
from support import oracle
from support.tiny import make_tokenizer
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import budwood
from budwood.checkpoints.locate import locate
from budwood.checkpoints.matrices import FloatMatrix
from budwood.checkpoints.quantize import FORMATS, NF4
from budwood.checkpoints.tensors import Tensors

IDS = list(range(5, 65))
FOUR = {"load_in_4bit": True, "bnb_4bit_compute_dtype": torch.float32}
SAVED = {
    "nf4": FOUR | {"bnb_4bit_quant_type": "nf4"},
    "nf4 double": FOUR | {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "fp4": FOUR,
    "fp4 double, stored as bf16": FOUR | {"bnb_4bit_use_double_quant": True, "bnb_4bit_quant_storage": torch.bfloat16},
    "nf4 partly": FOUR | {"bnb_4bit_quant_type": "nf4", "llm_int8_skip_modules": ["lm_head", "k_proj", "up_proj"]},
    "int8": {"load_in_8bit": True},
}


@pytest.mark.parametrize("kind", ["nf4", "fp4"])
def test_our_codes_are_theirs(kind):
    weights = torch.randn(256, 512, generator=torch.Generator().manual_seed(0)).bfloat16().float()
    weights[3, :64] = 0
    packed, state = bnb.quantize_4bit(weights, blocksize=64, quant_type=kind)
    ours, pairs = FORMATS[kind].quantize(weights.numpy()), packed.numpy().ravel()
    theirs = np.stack([pairs >> 4, pairs & 15], axis=1).reshape(256, 512)
    zeros = {"nf4": [7], "fp4": [0, 8]}[kind]  # FP4 has two
    assert ((ours.codes == theirs) | (np.isin(ours.codes, zeros) & np.isin(theirs, zeros))).all()
    np.testing.assert_array_equal(ours.dense(), bnb.dequantize_4bit(packed, state).numpy())


def test_blocks_that_cross_rows_are_theirs(tiny):
    folder, module = tiny.base("llama/odd"), "model.layers.0.mlp.up_proj"
    weights = oracle.reference(folder).get_submodule(module).weight.data
    theirs = bnb.dequantize_4bit(*bnb.quantize_4bit(weights, blocksize=64, quant_type="nf4")).numpy()
    ours = FloatMatrix(Tensors(locate(folder)), module, 100, 72).dense(3, 100, NF4)
    np.testing.assert_allclose(ours, theirs[3:], rtol=2e-3)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("family", "name"), [*(("llama", name) for name in SAVED), ("llama/odd", "nf4"), ("gpt2", "nf4")]
)
def test_checkpoint_saved_by_bitsandbytes(tiny, tmp_path, family, name):
    config = BitsAndBytesConfig(**SAVED[name])
    saved = AutoModelForCausalLM.from_pretrained(tiny.base(family), quantization_config=config, dtype=torch.float32)
    saved.save_pretrained(tmp_path)
    make_tokenizer().save_pretrained(tmp_path)
    dense = oracle.reference(tiny.base(family))
    for path, module in saved.named_modules():
        weight = getattr(module, "weight", None)
        if getattr(weight, "quant_state", None):
            values = bnb.dequantize_4bit(weight.data, weight.quant_state).float()
            dense.get_submodule(path).weight.data = values.T if family == "gpt2" else values
        elif getattr(weight, "SCB", None) is not None:
            dense.get_submodule(path).weight.data = weight.data * weight.SCB[:, None] / 127
    expected = oracle.logits(dense, IDS)
    with budwood.load(tmp_path, quantize="none") as model:
        assert oracle.kl(expected, model.logits(IDS)) < 1e-7
    with budwood.load(tmp_path) as model:
        assert model.quantize == name.split()[0]
        assert oracle.kl(expected, model.logits(IDS)) < 0.005
    with pytest.raises(budwood.LoadError, match="is stored as"):
        budwood.load(tmp_path, quantize="nf4" if name == "int8" else "int8")
