import json

import numpy as np
import pytest
import torch
from support import oracle
from support.tiny import ADAPTERS, END_OF_TURN, EOS, VOCABULARY
from transformers import BitsAndBytesConfig

import budwood

IDS = [1, *np.random.default_rng(0).integers(5, VOCABULARY, 299).tolist()]
KINDS = ("plain", "dora", "biases", "grown")
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def neox(tiny):
    with budwood.load(tiny.base("gpt_neox")) as model:
        for kind in KINDS:
            model.add_adapter(kind, tiny.adapter(kind, "gpt_neox"))
        yield model


@pytest.mark.parametrize("kind", [None, *KINDS])
def test_logits_with_all_adapters_loaded(tiny, neox, kind):
    grow = kind and ADAPTERS[kind].get("grow")
    reference = oracle.reference(
        tiny.base("gpt_neox"), kind and tiny.adapter(kind, "gpt_neox"), grow and VOCABULARY + grow
    )
    assert oracle.kl(oracle.logits(reference, IDS), neox.logits(IDS, kind)) < 1e-7


@pytest.mark.parametrize("options", [{"repetition_penalty": 1.3}, {"num_beams": 3}])
def test_the_same_engine_generates(tiny, neox, options):
    reference = oracle.reference(tiny.base("gpt_neox"), tiny.adapter("dora", "gpt_neox"))
    options = options | {"max_new_tokens": 10, "eos_token_id": [EOS, END_OF_TURN]}
    results = neox.generate_many([IDS, IDS[:5], IDS[:5]], adapter=["dora", "dora", "plain"], **options)
    assert [[r.token_ids] for r in results[:2]] == [
        oracle.generate(reference, ids, **options) for ids in (IDS, IDS[:5])
    ]


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("nf4", {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": torch.float32}),
        ("int8", {"load_in_8bit": True}),
    ],
)
def test_bitsandbytes(tiny, caplog, monkeypatch, kind, config):
    """The reference has its exact arithmetic. budwood gets a processor on which it would repack the weights."""
    adapter = tiny.adapter("plain", "gpt_neox")
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: False)
    reference = oracle.reference(
        tiny.base("gpt_neox"), adapter, quantization_config=BitsAndBytesConfig(**config), attn_implementation="sdpa"
    )
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)
    with budwood.load(adapter, quantize=kind) as model:
        assert oracle.kl(oracle.logits(reference, IDS[:40]), model.logits(IDS[:40])) < 1e-6
    assert "slower path" in caplog.text


def test_an_adapter_for_another_base(tiny, neox):
    with pytest.raises(budwood.LoadError, match="does not fit"):
        neox.add_adapter("other", tiny.adapter("plain"))


def test_remote_code_needs_trust(tiny, tmp_path, monkeypatch):
    folder, ran = tiny.copy(tiny.base(), tmp_path / "own"), tmp_path / "ran"
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    (folder / "own.py").write_text(
        f"from transformers import LlamaConfig, LlamaForCausalLM\nopen({str(ran)!r}, 'w').close()\n"
        "class Config(LlamaConfig):\n    model_type = 'own'\nclass Own(LlamaForCausalLM):\n    config_class = Config\n"
    )
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Own"}}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | own))
    with pytest.raises(budwood.LoadError, match="--trust-remote-code"):
        budwood.load(folder)
    assert not ran.exists()
    with budwood.load(folder, trust_remote_code=True) as model:
        assert oracle.kl(oracle.logits(oracle.reference(tiny.base()), IDS), model.logits(IDS)) < 1e-7
