"""An adapter runs on the model that it was trained on, in any packaging, and on no other."""

import logging
import shutil

import numpy as np
import pytest
import torch
from support import oracle
from support.commands import assert_refused, serving
from support.commands import budwood as run
from support.edits import edit_json, edit_tensors
from transformers import BitsAndBytesConfig

import budwood
from budwood.checkpoints.names import are_one_model, read_name

PLAIN, INSTRUCT = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA = "meta-llama/Llama-3.1-8B-Instruct"
COMMIT = "b" * 40
SAME = [
    (LLAMA, "unsloth/Meta-Llama-3.1-8B-Instruct-bnb-4bit"),
    (LLAMA, "unsloth/llama-3.1-8b-instruct-unsloth-bnb-4bit"),
    (LLAMA, "hugging-quants/Meta-Llama-3.1-8B-Instruct-AWQ-INT4"),
    (LLAMA, "RedHatAI/Meta-Llama-3.1-8B-Instruct-quantized.w4a16"),
    (LLAMA, "RedHatAI/Meta-Llama-3.1-8B-Instruct-FP8-dynamic"),
    (LLAMA, f"{LLAMA}@main"),
    (LLAMA, "/models/llama3.1_8b_instruct/"),
    (LLAMA, "models/meta-llama_Llama-3_1-8B-Instruct"),
    (LLAMA, rf"C:\hub\models--meta-llama--Llama-3.1-8B-Instruct\snapshots\{COMMIT}"),
    ("meta-llama/Llama-3-8B", "NousResearch/Meta-Llama-3-8B"),
    ("meta-llama/Llama-2-7b-chat-hf", "TheBloke/Llama-2-7B-Chat-GPTQ"),
    ("mistralai/Mistral-7B-v0.1", "alexsherstinsky/Mistral-7B-v0.1-sharded"),
    ("Qwen/Qwen2.5-7B-Instruct", "Qwen/Qwen2.5-7B-Instruct-GPTQ-Int4"),
    ("Qwen/Qwen2.5-7B-Instruct", "/root/modelscope/Qwen/Qwen2___5-7B-Instruct"),
    ("gpt2", "openai-community/gpt2"),
]
OTHER = [
    (PLAIN, INSTRUCT),
    (PLAIN, "unsloth/SmolLM2-135M-Instruct-bnb-4bit"),
    (PLAIN, "/models/SmolLM2-135M-Instruct"),
    (INSTRUCT, "/models/smollm2-135m"),
    (INSTRUCT, f"/cache/models--HuggingFaceTB--SmolLM2-135M/snapshots/{COMMIT}"),
    ("/a/SmolLM2-135M", "/b/SmolLM2-135M-Instruct"),
    (LLAMA, "meta-llama/Meta-Llama-3-8B-Instruct"),
    (LLAMA, "/models/Meta-Llama-3-8B-Instruct"),
    (LLAMA, "me/support-bot"),
    ("mistralai/Mistral-7B-Instruct-v0.2", "./Mistral-7B-Instruct-v0.1"),
    ("Qwen/Qwen3-8B", "Qwen/Qwen3-8B-Base"),
    ("Qwen/Qwen2.5-7B-Instruct", "/models/Qwen2.5-Coder-7B-Instruct"),
    ("google/gemma-3-1b-it", "google/gemma-3-1b-pt"),
    ("gpt2", "lvwerra/gpt2-imdb"),
]
UNTOLD = [
    *((LLAMA, name) for name in ("./base", "/opt/ml/model", "models/base", "outputs/merged", "/repository", "llama")),
    *((LLAMA, f"/data/{name}") for name in ("llama-8b", "llama-3.1-8b-chat", "my-Llama-3.1-8B-Instruct-copy-2")),
    (PLAIN, "/data/SmolLM2-135M-base"),
    ("/a/model", "/b/model"),
]


@pytest.mark.parametrize(("pairs", "verdict"), [(SAME, True), (OTHER, False), (UNTOLD, None)])
def test_names(pairs, verdict):
    both_ways = [*pairs, *(pair[::-1] for pair in pairs)]
    assert [pair for pair in both_ways if are_one_model(*map(read_name, pair)) is not verdict] == []


@pytest.fixture
def naming(tiny, tmp_path):
    def adapter(base, name="a"):
        folder = shutil.copytree(tiny.adapter("plain"), tmp_path / "adapters" / name, dirs_exist_ok=True)
        edit_json(folder / "adapter_config.json", base_model_name_or_path=str(base))
        return folder

    return adapter


@pytest.fixture
def downloaded(tiny, tmp_path, monkeypatch):
    """Puts the tiny Llama into an empty Hub cache, offline."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")

    def put(name):
        repository = tmp_path / "hub" / f"models--{name.replace('/', '--')}"
        (repository / "refs").mkdir(parents=True)
        (repository / "refs" / "main").write_text(COMMIT)
        return tiny.copy(tiny.base(), repository / "snapshots" / COMMIT)

    return put


def merge_a_lora(folder):
    def change(tensors):
        for name in (name for name in tensors if "q_proj" in name):
            tensors[name] += np.float32(0.003)

    edit_tensors(folder / "model.safetensors", change)
    return folder


@pytest.mark.parametrize(("served", "named"), [(PLAIN, INSTRUCT), (INSTRUCT, PLAIN)])
def test_every_way_in_refuses_another_model(downloaded, naming, served, named):
    downloaded(served)
    folder, cause = naming(named), f"trained on {named}, which is another model than {served}. "
    with budwood.load(served, adapter_dir=folder.parent) as model, serving(model, admin_key="k") as server:
        with pytest.raises(budwood.LoadError, match=f"{cause}.*--same-base {named} "):
            model.add_adapter("added", folder)
        from_folder = server.call("/v1/completions", {"model": "a", "prompt": "Hi"})
        body = {"lora_name": "sent", "lora_path": str(folder)}
        by_admin = server.call("/v1/load_lora_adapter", body, Authorization="Bearer k")
        assert all(reply.status >= 400 and cause in reply.text for reply in (from_folder, by_admin))
    with budwood.load(served, adapter_dir=folder.parent, same_base=named) as model:
        model.add_adapter("added", folder)
        np.testing.assert_array_equal(model.logits([1], "a"), model.logits([1], "added"))
        with pytest.raises(budwood.LoadError, match="another model"):
            model.add_adapter("third", naming("me/SmolLM2-135M-sql", "third"))


def test_the_command_line(downloaded, naming, tmp_path):
    downloaded(PLAIN)
    (tmp_path / "in.jsonl").write_text('{"prompt": "Hi", "adapter": "a"}\n')
    command = "batch", PLAIN, tmp_path / "in.jsonl", tmp_path / "out.jsonl", "--adapter", f"a={naming(INSTRUCT)}"
    assert_refused(run(*command), f"--same-base {INSTRUCT}")
    done = run(*command, "--same-base", INSTRUCT, "--max-new-tokens", 1)
    assert done.returncode == 0, done.stderr


def test_an_explicit_base_vouches_for_all_that_name_the_same(downloaded, naming):
    downloaded(PLAIN)
    with budwood.load(naming(INSTRUCT), base=PLAIN) as model:
        model.add_adapter("second", naming(INSTRUCT, "second"))
        model.add_adapter("packed", naming("unsloth/SmolLM2-135M-Instruct-bnb-4bit", "packed"))
        with pytest.raises(budwood.LoadError, match="another model"):
            model.add_adapter("third", naming("me/SmolLM2-135M-sql", "third"))


@pytest.mark.parametrize(("folder", "saved_from"), [("SmolLM2-135M", None), ("base", PLAIN)])
def test_a_folder_that_shows_its_model(tiny, downloaded, naming, tmp_path, folder, saved_from):
    base = tiny.copy(tiny.base(), tmp_path / folder)
    if saved_from:
        edit_json(base / "config.json", _name_or_path=saved_from)
    with budwood.load(base) as model:
        model.add_adapter("a", naming("unsloth/SmolLM2-135M-bnb-4bit"))
        with pytest.raises(budwood.LoadError, match="another model"):
            model.add_adapter("a", naming(INSTRUCT))


def test_weights_at_hand_count_for_more_than_names(tiny, downloaded, naming, tmp_path, caplog):
    downloaded(INSTRUCT)
    merge_a_lora(downloaded(PLAIN))
    oracle.reference(tiny.base(), dtype=torch.bfloat16).save_pretrained(tmp_path / "short", max_shard_size="200KB")
    with budwood.load(tiny.copy(tiny.base(), tmp_path / "SmolLM2-135M")) as model:
        for same in (INSTRUCT, tmp_path / "short"):
            model.add_adapter("a", naming(same))
        for other in (PLAIN, merge_a_lora(tiny.copy(tiny.base(), tmp_path / "merged"))):
            with pytest.raises(budwood.LoadError, match="another model"):
                model.add_adapter("a", naming(other))
    assert "Nothing shows" not in caplog.text


@pytest.mark.parametrize("options", [{"load_in_4bit": True}, {"load_in_8bit": True}])
@pytest.mark.filterwarnings("ignore")
def test_a_quantised_copy_is_the_same_model(tiny, model, naming, tmp_path, options):
    packed = oracle.reference(tiny.base(), dtype=torch.float16, quantization_config=BitsAndBytesConfig(**options))
    packed.save_pretrained(tmp_path / "packed")
    model.add_adapter("packed", naming(tmp_path / "packed"))
    edit_tensors(tmp_path / "packed" / "model.safetensors", lambda tensors: tensors["model.norm.weight"].fill(1))
    with pytest.raises(budwood.LoadError, match="another model"):
        model.add_adapter("packed", naming(tmp_path / "packed"))


@pytest.mark.parametrize("named", [INSTRUCT, "/scratch/base", "~nobody-here/base", "a\0b", "x" * 5000], ids=len)
def test_where_nothing_can_tell_it_loads_with_a_line(model, downloaded, naming, monkeypatch, caplog, named):
    import huggingface_hub

    download, asked = huggingface_hub.snapshot_download, []
    monkeypatch.setattr(
        huggingface_hub, "snapshot_download", lambda *name, **how: asked.append(how) or download(*name, **how)
    )
    with caplog.at_level(logging.WARNING):
        model.add_adapter("untold", naming(named))
    assert "Nothing shows" in caplog.text and all(how["local_files_only"] for how in asked)


def test_the_revision_that_unsloth_made_up(downloaded, naming):
    downloaded(PLAIN)
    config = naming(PLAIN) / "adapter_config.json"
    edit_json(config, revision="unsloth")
    with budwood.load(config.parent) as model:
        assert model.base.finetune.source.folder.name == COMMIT
    edit_json(config, revision="v9")
    with pytest.raises(budwood.LoadError, match="Cannot get the base"):
        budwood.load(config.parent)
