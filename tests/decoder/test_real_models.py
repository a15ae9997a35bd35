"""The accuracy limits, on real weights."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from support import oracle
from support.real import GRANITE, PIRATE, PROSE, SMOL, chat
from support.tiny import STACKS
from transformers import AutoTokenizer, BitsAndBytesConfig

import budwood


def prose_ids(name, count=512):
    return AutoTokenizer.from_pretrained(name)(PROSE[:8000]).input_ids[:count]


@pytest.fixture(scope="module")
def reference():
    return oracle.reference(SMOL, PIRATE)


@pytest.fixture(scope="module")
def expected(reference):
    return oracle.logits(reference, prose_ids(SMOL))


def test_none_is_transformers_and_peft(reference, expected):
    messages = chat("What should I plant in spring?")
    ids = AutoTokenizer.from_pretrained(SMOL).apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    with budwood.load(PIRATE, quantize="none") as model:
        assert (
            oracle.kl(expected, model.logits(prose_ids(SMOL)))
            < 1e-4
            < oracle.kl(expected, model.logits(prose_ids(SMOL), "base"))
        )
        result = model.generate(messages, max_new_tokens=30)
    assert result.prompt_token_ids == ids
    assert [result.token_ids] == oracle.generate(reference, ids, max_new_tokens=30)


@pytest.mark.parametrize("kind", ["nf4", "fp4"])
def test_4_bit_is_as_close_as_bitsandbytes(expected, kind):
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type=kind, bnb_4bit_compute_dtype=torch.float32)
    theirs = oracle.logits(oracle.reference(SMOL, PIRATE, quantization_config=config), prose_ids(SMOL))
    with budwood.load(PIRATE, quantize=kind) as model:
        ours = model.logits(prose_ids(SMOL))
    assert oracle.kl(expected, ours) < 1.1 * oracle.kl(expected, theirs)
    assert oracle.kl(theirs, ours) < 0.1 * oracle.kl(expected, theirs)


def test_int8_on_the_360m():
    name = "HuggingFaceTB/SmolLM2-360M-Instruct"
    with budwood.load(name) as model:
        assert model.quantize == "int8"
        assert oracle.kl(oracle.logits(oracle.reference(name), prose_ids(name)), model.logits(prose_ids(name))) < 0.01


def test_gpt2():
    name = "openai-community/gpt2"
    reference, ids = oracle.reference(name), prose_ids(name, 128)
    with budwood.load(name, quantize="none") as model:
        assert oracle.kl(oracle.logits(reference, ids), model.logits(ids)) < 1e-4
        assert [model.generate(ids[:9], max_new_tokens=16).token_ids] == oracle.generate(
            reference, ids[:9], max_new_tokens=16
        )


def test_the_example_adapters_differ(pirate):
    question = chat("My laptop will not turn on. What should I do?")
    own, triage, base = pirate.generate_many([question] * 3, adapter=[None, "triage", "base"], max_new_tokens=40)
    assert own.text.startswith("Arr") and triage.text.startswith('{"team": "') and base.text[:2] not in ("Ar", '{"')
    assert (own.finish_reason, own.token_ids[-1]) == ("stop", 2)


def test_granite_with_experts(tmp_path):
    """With a LoRA on its attention, routers and experts."""
    ids = prose_ids(GRANITE, 128)
    model = oracle.reference(GRANITE)
    bare = oracle.logits(model, ids)
    config = LoraConfig(r=2, target_modules=["q_proj", "v_proj"], target_parameters=[*STACKS, "router.weight"])
    torch.manual_seed(0)
    trained = get_peft_model(model, config).eval()
    for name, weight in trained.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(0, 0.003)
    trained.save_pretrained(tmp_path)
    adapted = oracle.logits(trained, ids)
    del model, trained
    with budwood.load(tmp_path, quantize="none") as ours:
        assert ours.base.is_fast_path
        assert oracle.kl(bare, ours.logits(ids, "base")) < 1e-4
        assert oracle.kl(adapted, ours.logits(ids)) < 1e-4 < oracle.kl(adapted, bare)
