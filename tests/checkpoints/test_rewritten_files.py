"""Files that change under a model, while it loads and afterwards."""

import itertools
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from support import oracle
from support.edits import edit_json, edit_tensors
from support.tiny import SHAPE, make_tokenizer
from transformers import AutoConfig, AutoModelForSequenceClassification

import budwood
from budwood.checkpoints import description
from budwood.checkpoints.locate import locate
from budwood.checkpoints.tensors import Tensors

IDS = [1, 9, 300, 41]
pytestmark = pytest.mark.filterwarnings("ignore")


def negate(path):
    """In place and at the same size, as `cp` of another checkpoint leaves it. Even the modification time stays."""
    status, other = path.stat(), shutil.copy(path, path.with_name("other"))
    edit_tensors(other, lambda tensors: [np.negative(values, out=values) for values in tensors.values()])
    shutil.copyfile(other, path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def truncate(path):
    os.truncate(path, 100)


def as_pickle(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    return folder


def change_at_the_third_read(monkeypatch, path, change):
    """Gives a list that holds the path once it has been changed."""
    read, count, lock, changed = Tensors.read, itertools.count(1), threading.Lock(), []

    def counting(tensors, name, *slices):
        with lock:
            if tensors.source.folder == path.parent and next(count) == 3:
                change(path)
                changed.append(path)
        return read(tensors, name, *slices)

    monkeypatch.setattr(Tensors, "read", counting)
    return changed


def save_classifier(folder):
    torch.manual_seed(0)
    config = AutoConfig.for_model("bert", **SHAPE, id2label={0: "safe", 1: "rude"})
    AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


OUTLIVES_ITS_FILES = """
import os, pathlib, sys, budwood
root = pathlib.Path(sys.argv[1])
checkers = [f"classifier:{root / name}?threshold=1" for name in ("bert", "bert-pickle", "bert-lora")]
models = [budwood.load(root / name) for name in ("llama-pickle", "neox-pickle")]
models.append(budwood.load(root / "neox-lora", base=root / "neox"))
models.append(budwood.load(root / "llama-lora", base=root / "llama", safety=checkers))
def texts():
    return [model.generate("Hello", max_new_tokens=3).text for model in models]
before = texts()
print([line.split()[-1] for line in open("/proc/self/maps") if str(root) in line], flush=True)
for path in root.glob("*/*"):
    os.truncate(path, 0)
print(texts() == before)
"""


@pytest.mark.linux_only("/proc")
def test_no_file_is_mapped_so_a_model_outlives_its_files(tiny, tmp_path):
    for name, family in (("llama", "llama"), ("neox", "gpt_neox")):
        tiny.copy(tiny.base(family), tmp_path / name)
        as_pickle(tiny.copy(tiny.base(family), tmp_path / f"{name}-pickle"))
        tiny.copy(tiny.adapter("dora", family), tmp_path / f"{name}-lora")
    as_pickle(tiny.copy(save_classifier(tmp_path / "bert"), tmp_path / "bert-pickle"))
    classifier = AutoModelForSequenceClassification.from_pretrained(tmp_path / "bert")
    get_peft_model(classifier, LoraConfig(task_type="SEQ_CLS")).save_pretrained(tmp_path / "bert-lora")
    make_tokenizer().save_pretrained(tmp_path / "bert-lora")
    done = subprocess.run([sys.executable, "-c", OUTLIVES_ITS_FILES, tmp_path], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "[]\nTrue\n"), done.stderr


OVERWRITTEN_ALL_THE_TIME = """
import hashlib, pathlib, shutil, sys, threading, budwood
base, folder, *versions = map(pathlib.Path, sys.argv[1:])
model, seen, done = budwood.load(base, quantize="none"), {}, threading.Event()
def look(path):
    model.add_adapter("a", path)
    seen.setdefault(model.adapters.get("a").adapter.digest, set()).add(model.logits([1, 9], "a").tobytes())
def overwrite():
    while not done.wait(0.01):
        versions.reverse()
        shutil.copyfile(versions[0] / "adapter_model.safetensors", folder / "adapter_model.safetensors")
for version in versions:
    look(version)
threading.Thread(target=overwrite, daemon=True).start()
for _ in range(100):
    try:
        look(folder)
    except budwood.LoadError as error:
        assert "changed while it was read" in str(error) or "truncated" in str(error), error
done.set()
print([len(logits) for logits in seen.values()])
"""


def test_cp_over_an_adapter_gives_one_version_or_an_error(tiny, tmp_path):
    folder, other = (tiny.copy(tiny.adapter("plain"), tmp_path / name) for name in ("served", "other"))
    edit_tensors(other / "adapter_model.safetensors", lambda tensors: [v.fill(0.1) for v in tensors.values()])
    arguments = tiny.base(), folder, tiny.adapter("plain"), other
    done = subprocess.run([sys.executable, "-c", OVERWRITTEN_ALL_THE_TIME, *arguments], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "[1, 1]\n"), done.stderr


@pytest.mark.parametrize("change", [negate, truncate])
@pytest.mark.parametrize("family", ["llama", "gpt_neox"])
def test_a_base_that_changes_while_it_loads_leaves_nothing_in_the_cache(tiny, tmp_path, monkeypatch, family, change):
    folder = tiny.copy(tiny.base(family), tmp_path / "base")
    path = folder / "model.safetensors"
    edit_tensors(path, lambda tensors: tensors[min(tensors)][0].fill(len(change.__name__)))  # new to the cache
    original, expected = path.read_bytes(), oracle.logits(oracle.reference(folder), IDS)
    change_at_the_third_read(monkeypatch, path, change)
    with pytest.raises(budwood.LoadError, match="changed while it was read"):
        budwood.load(folder, quantize="none")
    path.write_bytes(original)
    with budwood.load(folder, quantize="none") as model:
        assert oracle.kl(expected, model.logits(IDS)) < 1e-7


@pytest.mark.parametrize("family", ["llama", "gpt_neox"])
def test_an_adapter_that_changes_while_it_loads_keeps_its_old_weights(tiny, tmp_path, monkeypatch, family):
    folder = tiny.copy(tiny.adapter("plain", family), tmp_path / "a")
    path = folder / "adapter_model.safetensors"
    with budwood.load(tiny.base(family), quantize="none", adapter_dir=tmp_path) as model:
        old = model.logits(IDS, "a")
        shutil.copytree(tiny.adapter("dora", family), folder, dirs_exist_ok=True)
        changed = change_at_the_third_read(monkeypatch, path, negate)
        np.testing.assert_array_equal(model.logits(IDS, "a"), old)
        assert changed
        expected = oracle.logits(oracle.reference(tiny.base(family), folder), IDS)
        assert oracle.kl(expected, model.logits(IDS, "a")) < 1e-7


def test_an_adapters_files_belong_together(tiny, model, tmp_path, monkeypatch):
    folder = tiny.copy(tiny.adapter("plain"), tmp_path / "a")
    change_at_the_third_read(monkeypatch, folder / "adapter_config.json", lambda path: edit_json(path, lora_alpha=1))
    with pytest.raises(budwood.LoadError, match="changed while it was read"):
        model.add_adapter("torn", folder)


@pytest.mark.parametrize("kind", ["dora", "grown"])
def test_adapters_meet_the_base_that_is_served(tiny, tmp_path, kind):
    folder, adapter = tiny.copy(tiny.base(), tmp_path / "base"), tiny.copy(tiny.adapter(kind), tmp_path / "a")
    path = folder / "model.safetensors"
    edit_json(adapter / "adapter_config.json", lora_alpha=5)  # new to the cache
    expected = oracle.logits(oracle.reference(folder, adapter, 703 if kind == "grown" else None), IDS)
    with budwood.load(folder, quantize="none") as model:
        negate(path)
        with pytest.raises(budwood.LoadError, match="rewritten after it was loaded"):
            model.add_adapter("late", adapter)
        shutil.copyfile(tiny.base() / path.name, path)
        (folder / "other").replace(path)  # the file that was loaded is whole again, though it has lost its name
        model.add_adapter("late", adapter)
        assert oracle.kl(expected, model.logits(IDS, "late")) < 1e-7


def test_a_description_is_of_the_bytes_that_its_key_names(tiny, tmp_path, monkeypatch):
    folder = tiny.copy(tiny.base(), tmp_path / "base")
    template, run = Path(folder, "chat_template.jinja"), subprocess.run
    template.write_text("first")

    def run_after_a_change(*arguments, **options):
        template.write_text("second")
        return run(*arguments, **options)

    monkeypatch.setattr(subprocess, "run", run_after_a_change)
    description.describe(locate(folder))
    template.write_text("first")
    assert description.describe(locate(folder)).chat_templates == {"default": "first"}
