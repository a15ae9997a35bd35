"""Families by adapter kinds, against transformers and PEFT."""

import json

import numpy as np
import pytest
import torch
from support import oracle
from support.tiny import (
    ADAPTERS,
    BASES,
    BASES_ONLY_ON_CPU,
    EXPERT_ADAPTERS,
    VOCABULARY,
    WITH_EXPERTS,
    make_tokenizer,
    train,
)

import budwood
from budwood.checkpoints.quantize import INT8

IDS = [1, 7, 300, 5, 9, *np.random.default_rng(0).integers(5, VOCABULARY, 300).tolist()]  # past one span and chunk
FAMILIES = [name for name in BASES if name != "gpt_neox"]
CORE_KINDS = ("plain", "dora", "patterns", "subset", "biases", "embedding", "saved", "tokens", "grown")
MATRIX = [
    (family, kind) for family in FAMILIES for kind in (ADAPTERS if family in ("llama", "llama/tied") else CORE_KINDS)
] + [(family, kind) for family in WITH_EXPERTS for kind in EXPERT_ADAPTERS]
ROPES = {
    "linear": {"factor": 3.0},
    "dynamic": {"factor": 3.0},
    "llama3": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64},
    "yarn": {"factor": 4.0, "original_max_position_embeddings": 256},
    "longrope": {"short_factor": [1 + i / 8 for i in range(16)], "long_factor": [9.0] * 16, "factor": 2.0,
                 "original_max_position_embeddings": 512},
}  # fmt: skip


@pytest.fixture(scope="module")
def loaded(tiny):
    models = {}
    yield (
        lambda family: models.get(family) or models.setdefault(family, budwood.load(tiny.base(family), quantize="none"))
    )
    for model in models.values():
        model.close()


@pytest.mark.parametrize("family", FAMILIES)
def test_base(tiny, loaded, family):
    assert loaded(family).base.is_fast_path
    assert oracle.kl(oracle.logits(oracle.reference(tiny.base(family)), IDS), loaded(family).logits(IDS)) < 1e-7


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("family", "kind"), MATRIX)
def test_adapter(tiny, loaded, family, kind):
    grow, model = ADAPTERS.get(kind, {}).get("grow", 0), loaded(family)
    ids = [*range(VOCABULARY, VOCABULARY + grow), *IDS[:60]]
    reference = oracle.reference(tiny.base(family), tiny.adapter(kind, family), grow and VOCABULARY + grow)
    model.add_adapter(kind, tiny.adapter(kind, family))
    assert oracle.kl(oracle.logits(reference, ids), model.logits(ids, kind)) < 1e-7
    assert oracle.kl(model.logits(IDS[:60]), model.logits(IDS[:60], kind)[:, :VOCABULARY]) > 1e-3


@pytest.mark.parametrize("quantize", ["none", "int8", "nf4"])
def test_all_kinds_in_one_batch_give_what_each_gives_alone(tiny, quantize):
    names, options = ["base", *ADAPTERS], {"max_new_tokens": 12, "logprobs": 0, "ignore_eos": True}
    with budwood.load(tiny.base("llama/tied"), quantize=quantize) as model:
        for kind in ADAPTERS:
            model.add_adapter(kind, tiny.adapter(kind, "llama/tied"))
        together = model.generate_many([IDS[:9]] * len(names), adapter=names, **options)
        alone = [model.generate(IDS[:9], adapter=name, **options) for name in names]
    assert [result.scores for result in together] == [result.scores for result in alone]
    assert len({result.scores[-1].logprob for result in alone}) == len(names)


@pytest.mark.parametrize("kind", ["dora", "saved", "saved-linear", "grown-head", "biases"])
def test_adapters_over_a_quantised_base(tiny, kind):
    base, adapter, grow = tiny.base("llama/tied"), tiny.adapter(kind, "llama/tied"), ADAPTERS[kind].get("grow", 0)
    expected = oracle.logits(oracle.reference(base, adapter, grow and VOCABULARY + grow), IDS[:60])
    with budwood.load(adapter, quantize="int8") as model:
        assert oracle.kl(expected, model.logits(IDS[:60])) < 0.01


@pytest.mark.parametrize("spelling", ["rope_parameters", "rope_scaling"])
@pytest.mark.parametrize("kind", ROPES)
def test_rope_scaling(tiny, tmp_path, kind, spelling):
    folder = tiny.copy(tiny.base(), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    del config["rope_parameters"]
    if spelling == "rope_scaling":
        config |= {"rope_theta": 500.0, "rope_scaling": {"type": kind, **ROPES[kind]}}
    else:
        config["rope_parameters"] = {"rope_type": kind, "rope_theta": 500.0, **ROPES[kind]}
    (folder / "config.json").write_text(json.dumps(config))
    with budwood.load(folder, quantize="none") as model:
        assert oracle.kl(oracle.logits(oracle.reference(folder), IDS), model.logits(IDS)) < 1e-7


def test_phi_3s_own_spelling_of_longrope(tiny, tmp_path):
    path = tiny.copy(tiny.base("phi3"), tmp_path / "model") / "config.json"
    config = {key: value for key, value in json.loads(path.read_text()).items() if key != "rope_parameters"}
    scaling = {"type": "longrope", "short_factor": [1 + i / 8 for i in range(12)], "long_factor": [9.0] * 12}
    config |= {"rope_scaling": scaling, "partial_rotary_factor": 0.75, "original_max_position_embeddings": 320}
    path.write_text(json.dumps(config))
    with budwood.load(path.parent, quantize="none") as model:
        assert oracle.kl(oracle.logits(oracle.reference(path.parent), IDS), model.logits(IDS)) < 1e-7
        assert model.context == 320


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sharded_16_bit_checkpoint(tiny, tmp_path, dtype):
    oracle.reference(tiny.base()).to(dtype).save_pretrained(tmp_path, max_shard_size="200KB")
    make_tokenizer().save_pretrained(tmp_path)
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    with budwood.load(tmp_path, quantize="none") as model:
        assert oracle.kl(oracle.logits(oracle.reference(tmp_path), IDS), model.logits(IDS)) < 1e-7


def test_a_grown_vocabulary_belongs_to_its_adapter(tiny, loaded):
    model = loaded("llama")
    model.add_adapter("grown", tiny.adapter("grown"))
    push = {"max_new_tokens": 1, "logit_bias": {VOCABULARY: 100}}
    result = model.generate([{"role": "user", "content": "<SQL>"}], adapter="grown", **push)
    assert (VOCABULARY in result.prompt_token_ids, result.text) == (True, "<SQL>")
    assert VOCABULARY not in model.generate("<SQL>", max_new_tokens=1).prompt_token_ids
    assert model.logits([1]).shape == (1, VOCABULARY)
    with pytest.raises(budwood.RequestError, match="ids end at 699"):
        model.generate("a", **push)


@pytest.mark.parametrize("quantize", ["none", "nf4"])
@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "gpt_oss"])
def test_adapters_on_experts_in_one_batch_give_what_each_gives_alone(tiny, family, quantize):
    names, options = ["base", "plain", *EXPERT_ADAPTERS], {"max_new_tokens": 12, "logprobs": 0, "ignore_eos": True}
    with budwood.load(tiny.base(family), quantize=quantize) as model:
        for kind in names[1:]:
            model.add_adapter(kind, tiny.adapter(kind, family))
        together = model.generate_many([IDS[:30]] * len(names), adapter=names, **options)
        alone = [model.generate(IDS[:30], adapter=name, **options) for name in names]
    assert [result.scores for result in together] == [result.scores for result in alone]
    assert len({result.scores[-1].logprob for result in alone}) == len(names)


@pytest.mark.parametrize("family", BASES_ONLY_ON_CPU)
def test_int8_costs_what_its_rounding_costs_in_transformers(tiny, family):
    """Tiny random models magnify rounding by different amounts. We round as much again, in the activations.

    A near tie between experts may fall the other way, so the typical row counts.
    """
    adapter = tiny.adapter("experts" if family in WITH_EXPERTS else "plain", family)
    reference = oracle.reference(tiny.base(family), adapter)
    expected = oracle.logits(reference, IDS)
    for name, weight in reference.named_parameters():
        if weight.ndim > 1 and "lora" not in name:
            rows = weight.detach().numpy().reshape(-1, weight.shape[-1])
            rows[:] = INT8.quantize(rows).dense()[:, : rows.shape[1]]

    def typical_error(logits):
        return np.median([oracle.kl(*rows) for rows in zip(expected, logits, strict=True)])

    with budwood.load(adapter, quantize="int8") as model:
        assert typical_error(model.logits(IDS)) < 2 * 2 * typical_error(oracle.logits(reference, IDS))  # with a margin


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "gemma4_text", "lfm2"])
def test_generating_is_transformers(tiny, loaded, family):
    """Here most of a prompt's rows are not scored, and the state is carried from step to step."""
    reference = oracle.reference(tiny.base(family))
    for options in ({"max_new_tokens": 40}, {"max_new_tokens": 8, "num_beams": 3}):
        assert [loaded(family).generate(IDS[:70], **options).token_ids] == oracle.generate(
            reference, IDS[:70], **options
        )


def test_gemma_4_needs_every_embedding_of_an_added_token(tiny, loaded, tmp_path):
    model = oracle.reference(tiny.base("gemma4_text"), vocabulary=VOCABULARY + 3)
    train(model, {}).save_pretrained(tmp_path)
    with pytest.raises(budwood.LoadError, match="holds no weights for embed_tokens_per_layer"):
        loaded("gemma4_text").add_adapter("incomplete", tmp_path)
