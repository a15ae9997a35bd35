"""Right or refused: what cannot be applied is named."""

import json
import logging
from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file
from support.edits import edit_json, edit_tensors

import budwood
from budwood import cache
from budwood.checkpoints.description import describe
from budwood.checkpoints.locate import locate
from budwood.decoder.architecture import Architecture
from budwood.decoder.checkpoint import Checkpoint
from budwood.errors import UnsupportedError

Q = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture
def adapter(tiny, tmp_path):
    return tiny.copy(tiny.adapter("plain"), tmp_path / "checkpoint-500")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        *(
            ({"init_lora_weights": start}, "changed the base.*Convert")
            for start in ("pissa", "pissa_niter_4", "olora", "loftq", "corda")
        ),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
        ({"target_parameters": "experts"}, "target_parameters"),
        ({"use_future": True}, "use_future"),
        ({"use_qalora": True, "unsloth_training_method": "qlora"}, "use_qalora"),
        ({"unsloth_fused_expert_lora": {"lora_A_layout": "grouped_by_expert"}}, "unsloth_fused_expert_lora"),
        ({"peft_type": "PROMPT_TUNING"}, "PROMPT_TUNING.*train a LoRA"),
        ({"peft_type": "IA3"}, "IA3.*merge_and_unload"),
        ({"lora_parameters": {"rank": 8}}, "MLX"),
        ({"task_type": "TOKEN_CLS"}, "TOKEN_CLS"),
        ({"r": 5}, "does not fit"),
        ({"r": "4"}, "bad r"),
        ({"rank_pattern": {"(": 2}}, "bad rank_pattern"),
        ({"use_dora": True}, "no lora_magnitude_vector"),
        ({"target_modules": ["q_proj"]}, "matches nothing"),
        ({"modules_to_save": ["lm_head"]}, "targets lm_head"),
    ],
)
def test_config(model, adapter, changes, cause):
    edit_json(adapter / "adapter_config.json", **changes)
    with pytest.raises(budwood.LoadError, match=cause):
        model.add_adapter("bad", adapter)
    assert "bad" not in model.adapters.names()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda tensors: tensors.pop(f"{Q}.lora_B.weight"), "no lora_B.weight"),
        (lambda tensors: tensors.update({"base_model.model.score.weight": np.ones(2, np.float32)}), "score.weight"),
        (lambda tensors: tensors[f"{Q}.lora_A.weight"].fill(np.nan), "NaN"),
    ],
)
def test_tensors(model, adapter, change, cause):
    edit_tensors(adapter / "adapter_model.safetensors", change)
    with pytest.raises(budwood.LoadError, match=cause):
        model.add_adapter("bad", adapter)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 9) | st.floats() | st.text("q_proj(.", max_size=6),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text("q(", max_size=2), inner, max_size=2),
    max_leaves=3,
)


@given(data=st.data(), value=JSON)
def test_any_config_value_loads_or_is_refused(tiny, model, tmp_path_factory, data, value):
    path = tiny.copy(tiny.adapter("plain"), tmp_path_factory.mktemp("any") / "a") / "adapter_config.json"
    edit_json(path, **{data.draw(st.sampled_from(sorted(json.loads(path.read_text())))): value})
    try:
        model.add_adapter("any", path.parent)
        assert model.logits([1], "any").shape == (1, 700)
    except budwood.LoadError as error:
        assert "\n" not in str(error)


@given(place=st.integers(0, 3000), byte=st.integers(0, 255), cut=st.booleans())
def test_any_damage_to_the_file_loads_or_is_refused(tiny, model, tmp_path_factory, place, byte, cut):
    path = tiny.copy(tiny.adapter("plain"), tmp_path_factory.mktemp("any") / "a") / "adapter_model.safetensors"
    data = path.read_bytes()
    path.write_bytes(data[:place] + bytes([byte]) + data[place + 1 :] * (not cut))
    try:
        model.add_adapter("any", path.parent)
        assert not cut
    except budwood.LoadError as error:
        assert str(path.parent) in str(error)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"sliding_window": -1}, "sliding_window"),
        ({"query_pre_attn_scalar": -1}, "query_pre_attn_scalar"),
        ({"rms_norm_eps": -1.0}, "rms_norm_eps"),
        ({"head_dim": 10**12}, "head_dim"),
        ({"rope_parameters": {"rope_theta": 0}}, "rope_theta"),
        ({"rope_parameters": {"rope_theta": 9, "partial_rotary_factor": 1e12}}, "rotary dimensions"),
        ({"rope_parameters": {"rope_theta": 9, "rope_type": "linear", "factor": 0}}, "not finite"),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_values_that_no_model_has(tiny, changes, cause):
    with pytest.raises(budwood.LoadError, match=cause):
        Architecture(describe(locate(tiny.base("gemma2"))).config | changes, "it")


def loads_or_is_refused(folder):
    try:
        with budwood.load(folder, quantize="nf4") as model:
            assert len(model.generate([1, 9], max_new_tokens=2, ignore_eos=True).token_ids) == 2
    except (budwood.LoadError, budwood.RequestError) as error:
        assert "\n" not in str(error)


@settings(max_examples=12)
@given(data=st.data(), value=st.sampled_from([None, 0, -1, 1, 3, 0.5, 10**12, "x", [], {}]))
def test_any_base_config_value_loads_or_is_refused(tiny, tmp_path_factory, data, value):
    path = tiny.copy(tiny.base("gemma2"), tmp_path_factory.mktemp("any") / "a") / "config.json"
    edit_json(path, **{data.draw(st.sampled_from(sorted(json.loads(path.read_text())))): value})
    loads_or_is_refused(path.parent)


@settings(max_examples=40)
@given(name=st.sampled_from(["model.safetensors"] * 4 + ["generation_config.json", "tokenizer.json"]), data=st.data())
def test_any_damage_to_a_base_loads_or_is_refused(tiny, tmp_path_factory, name, data):
    path = tiny.copy(tiny.base(), tmp_path_factory.mktemp("any") / "a") / name
    content = path.read_bytes()
    place, patch = data.draw(st.integers(0, min(4000, len(content) - 1))), data.draw(st.binary(min_size=1, max_size=4))
    path.write_bytes(content[:place] + patch + content[place + len(patch) :] * data.draw(st.integers(0, 1)))
    loads_or_is_refused(path.parent)


class Harmful:
    def __reduce__(self):
        return print, ("ran",)


def test_bin_files_hold_weights_only(model, adapter, capsys):
    tensors = {name: torch.tensor(values) for name, values in load_file(adapter / "adapter_model.safetensors").items()}
    (adapter / "adapter_model.safetensors").unlink()
    torch.save(tensors, adapter / "adapter_model.bin")
    model.add_adapter("bin", adapter)
    np.testing.assert_array_equal(model.logits([1, 9], "bin"), model.logits([1, 9], "one"))
    torch.save(tensors | {"x": Harmful()}, adapter / "adapter_model.bin")
    with pytest.raises(budwood.LoadError, match="more than tensors"):
        model.add_adapter("bin", adapter)
    assert "ran" not in capsys.readouterr().out


@pytest.mark.parametrize(
    "notes",
    [
        {"unsloth_training_method": "qlora", "unsloth_load_in_4bit": True},
        {"unsloth_fixed": True, "unsloth_version": "2026.3.4"},
        {"lora_dtype": "bf16", "lorap_lr_ratio": 16.0, "lorap_emb_lr": 1e-6},
    ],
)
def test_a_trainers_notes_change_nothing(model, adapter, notes):
    edit_json(adapter / "adapter_config.json", **notes)
    model.add_adapter("noted", adapter)
    assert model.adapters.get("noted").adapter.digest == model.adapters.get("one").adapter.digest
    np.testing.assert_array_equal(model.logits([1, 9], "noted"), model.logits([1, 9], "one"))


def test_a_base_from_another_machine(tiny, adapter, caplog):
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="/scratch/models/llama")
    with pytest.raises(budwood.LoadError, match=r"/scratch/models/llama.*--base"):
        budwood.load(adapter)
    with caplog.at_level(logging.WARNING), budwood.load(adapter, base=tiny.base()):
        assert "/scratch/models/llama" in caplog.text and str(tiny.base()) in caplog.text


def test_an_added_token_with_no_embedding(tiny, model, adapter):
    for file in tiny.adapter("grown").glob("tokenizer*"):
        (adapter / file.name).write_bytes(file.read_bytes())
    with pytest.raises(budwood.LoadError, match="'<SQL>', but the adapter holds no embedding"):
        model.add_adapter("bad", adapter)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda tensors: tensors.pop("model.norm.weight"), "lacks the tensor norm.weight"),
        (lambda tensors: tensors.pop("lm_head.weight"), "lacks the tensor lm_head.weight"),
        (lambda tensors: tensors.update({"model.layers.0.mlp.up_proj.bias": np.ones(192, np.float32)}), "up_proj.bias"),
        (lambda tensors: tensors["lm_head.weight"].fill(np.inf), "infinity"),
    ],
)
def test_base_tensors(tiny, tmp_path, change, cause):
    edit_tensors(tiny.copy(tiny.base(), tmp_path / "b") / "model.safetensors", change)
    with pytest.raises(budwood.LoadError, match=cause):
        budwood.load(tmp_path / "b")


def test_generation_config(tiny, tmp_path):
    folder = tiny.copy(tiny.base(), tmp_path / "b")
    edit_json(folder / "generation_config.json", max_new_tokens=3, do_sample=True, top_k=7, epsilon_cutoff=0.0)
    with budwood.load(folder) as model:
        settings = model.prepare("a", top_k=9).task.settings
    assert (settings.max_new_tokens, settings.do_sample, settings.top_k) == (3, True, 9)
    edit_json(folder / "generation_config.json", epsilon_cutoff=0.1)
    with pytest.raises(budwood.LoadError, match="epsilon_cutoff"):
        budwood.load(folder)


def test_too_big_for_memory(tiny, monkeypatch):
    monkeypatch.setattr("budwood.decoder.checkpoint.available_memory", lambda: 700_000)
    assert budwood.load(tiny.base()).quantize == "nf4"
    with pytest.raises(budwood.LoadError, match=r"needs .* as none, but 0\.7 MB is free\. As nf4"):
        budwood.load(tiny.base(), quantize="none")


def test_the_cache_follows_content_and_mends_itself(tiny, tmp_path, monkeypatch):
    folder = tiny.copy(tiny.base(), tmp_path / "b")
    budwood.load(folder, quantize="nf4").close()
    monkeypatch.setenv("BUDWOOD_CACHE", str(tmp_path / "cache"))

    def logits():
        with budwood.load(folder, quantize="nf4") as model:
            return model.logits([1, 9])

    first = logits()
    entries = [path for path in (cache.folder() / "weights").iterdir() if not path.suffix]
    assert len(entries) == 2  # the matrices, and the embeddings
    for entry in entries:
        whole, written = entry.read_bytes(), entry.stat().st_mtime_ns
        assert (logits() == first).all() and entry.stat().st_mtime_ns == written
        for damaged in (whole[:-100], b"", whole[:5000] + bytes([whole[5000] ^ 1]) + whole[5001:]):
            entry.unlink()
            entry.write_bytes(damaged)
            assert (logits() == first).all() and entry.read_bytes() == whole
    edit_tensors(folder / "model.safetensors", lambda tensors: tensors["model.norm.weight"].fill(2))
    assert (logits() != first).any()


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "gemma4_text", "gemma4_text/experts", "gpt_oss", "lfm2_moe"])
@pytest.mark.filterwarnings("ignore")
def test_any_value_in_a_newer_familys_config_fits_the_weights_or_is_refused(tiny, family):
    source = locate(tiny.base(family))
    config = describe(source).config
    refusals = 0
    for key, value in product(config, [None, 0, -1, 3, 0.5, 10**12, "x", [], {}]):
        try:
            Checkpoint(source, Architecture(config | {key: value}, "it"))
        except (budwood.LoadError, UnsupportedError):
            refusals += 1
    assert refusals > 100
