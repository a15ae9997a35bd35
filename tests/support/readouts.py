"""Tiny classifiers and embedding models, saved by transformers, PEFT and sentence-transformers."""

import warnings

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModel, AutoModelForSequenceClassification

from support.tiny import EVERYWHERE

TEXTS = ["The class of an object", "x", "A much longer text, which goes past the end of its first page. " * 4]


def write_recipe(folder, *lines):
    (folder / "budwood.toml").write_text("\n".join(["version = 1", *lines]))
    return folder


def trained(model, task_type, **options):
    torch.manual_seed(len(repr(options)))
    with warnings.catch_warnings(action="ignore"):
        model = get_peft_model(model, LoraConfig(**EVERYWHERE | options, task_type=task_type))
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += torch.randn_like(weight) * 0.08
    return model.eval()


def classifier_adapter(base, folder, labels=3, task_type="SEQ_CLS", **options):
    """Gives the model as PEFT loads it again."""
    bare = AutoModelForSequenceClassification.from_pretrained(base, num_labels=labels)
    trained(bare, task_type, **options).save_pretrained(folder)
    return PeftModel.from_pretrained(
        AutoModelForSequenceClassification.from_pretrained(base, num_labels=labels), folder
    )


def embedding_adapter(base, folder):
    model = trained(AutoModel.from_pretrained(base), "FEATURE_EXTRACTION")
    model.save_pretrained(folder)
    return model


def run(model, ids):
    with torch.no_grad():
        return model(input_ids=torch.tensor([ids]))


def served_adapters(tiny):
    """One of each kind for the tiny Llama, by name."""
    folder = tiny.folder / "kinds"
    if not folder.exists():
        classifier_adapter(tiny.base(), folder / "spam")
        write_recipe(folder / "spam", 'labels = ["safe", "spam", "scam"]')
        classifier_adapter(tiny.base(), folder / "reward", labels=1)
        embedding_adapter(tiny.base(), folder / "search")
        write_recipe(folder / "search", 'pooling = "mean"', "normalize = true")
    return {path.name: path for path in sorted(folder.iterdir())} | {"writer": tiny.adapter("plain")}
