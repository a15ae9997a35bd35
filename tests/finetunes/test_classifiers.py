"""Classifiers and reward models, against transformers and PEFT."""

import asyncio

import numpy as np
import pytest
import torch
from support.commands import paused
from support.edits import edit_json, edit_tensors
from support.readouts import TEXTS, classifier_adapter, run, served_adapters, trained, write_recipe
from support.tiny import VOCABULARY, make_tokenizer
from transformers import AutoModelForSequenceClassification, pipeline

import budwood

CHAT = [{"role": "user", "content": "What is a class?"}, {"role": "assistant", "content": "A kind of object."}]
pytestmark = pytest.mark.filterwarnings("ignore")


def assert_same(found, reference, ids):
    assert found.prompt_token_ids == ids
    np.testing.assert_allclose(found.logits, run(reference, ids).logits[0], atol=1e-4)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"task_type": None, "modules_to_save": ["score"]}),
        ("llama/tied", {"use_dora": True}),
        ("gemma2", {}),  # whose cap is only for the output head
        ("qwen3_5_text", {}),
        ("gpt2", {}),
    ],
)
def test_an_adapter_gives_pefts_logits(tiny, tmp_path, family, options):
    reference = classifier_adapter(tiny.base(family), tmp_path, **options)
    tokenizer = make_tokenizer()
    with budwood.load(tmp_path, quantize="none") as model:
        for text in (*TEXTS, "It ends with padding<pad><pad>"):
            assert_same(model.classify(text), reference, tokenizer(text).input_ids)
        assert_same(model.classify(CHAT), reference, tokenizer.apply_chat_template(CHAT).input_ids)
        assert list(model.classify("x").scores) == ["LABEL_0", "LABEL_1", "LABEL_2"]


def test_a_pad_token_that_training_added(tiny, kinds, tmp_path):
    tokenizer = make_tokenizer()
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    reference = AutoModelForSequenceClassification.from_pretrained(tiny.base())
    reference.resize_token_embeddings(VOCABULARY + 1, mean_resizing=False)
    reference = trained(reference, "SEQ_CLS")
    reference.save_pretrained(tmp_path, save_embedding_layers=True)
    tokenizer.save_pretrained(tmp_path)
    with budwood.load(tmp_path, quantize="none") as model:
        assert_same(model.classify("a [PAD] b"), reference, tokenizer("a [PAD] b").input_ids)


@pytest.mark.parametrize(
    ("labels", "problem_type"),
    [("abc", None), ("abc", "multi_label_classification"), ("ab", "regression"), ("a", None)],
)
def test_a_whole_checkpoint_gives_the_pipelines_scores(tiny, tmp_path, labels, problem_type):
    options = {"id2label": dict(enumerate(labels)), "problem_type": problem_type}
    reference = AutoModelForSequenceClassification.from_pretrained(tiny.base(), **options)
    reference.score.weight.data.normal_(0, 0.2)
    reference.save_pretrained(tmp_path)
    make_tokenizer().save_pretrained(tmp_path)
    expected = pipeline("text-classification", reference, tokenizer=make_tokenizer(), top_k=None)(TEXTS)
    with budwood.load(tmp_path, quantize="none") as model:
        for found, ranked in zip(model.classify_many(TEXTS), expected, strict=True):
            assert found.label == ranked[0]["label"]
            assert found.scores == pytest.approx({one["label"]: one["score"] for one in ranked}, abs=1e-4)
            if problem_type == "multi_label_classification":
                assert set(found.labels) == {one["label"] for one in ranked if one["score"] >= 0.5}
        with pytest.raises(budwood.LoadError, match="no output head"):
            model.add_adapter("writer", tiny.adapter("plain"))
    with pytest.raises(budwood.LoadError, match="int4 is calibrated"):
        budwood.load(tmp_path, quantize="int4")


@pytest.mark.parametrize("quantize", ["none", "int8"])
def test_a_mixed_batch_changes_no_bit(tiny, quantize):
    """The long text is cut into chunks at other places, and later comes from the prefix cache."""
    texts = [*TEXTS, "Some words. " * 70]
    with budwood.load(tiny.base(), quantize=quantize, adapters=served_adapters(tiny)) as model:

        def start(name, text, salt):
            finetune = model.adapters.get(name)
            if not finetune.readout:
                return model.stream(text, adapter=name, max_new_tokens=4, logprobs=0, cache_salt=salt)
            return model.submit(model.pooled_request_maker(finetune.kind, name, {"cache_salt": salt}).make(text))

        def outcome(stream):
            return stream.pooled().tolist() if stream.request.task.pooling else stream.result().scores

        cases = [(name, text) for text in texts for name in ("spam", "writer", "search", "base", "reward")]
        alone = [outcome(start(*case, salt=str(case))) for case in cases]
        for _ in range(2):
            with paused(model):
                streams = [start(*case, salt="together") for case in cases]
            assert list(map(outcome, streams)) == alone
        assert streams[-1].progress.cached_tokens > 100


def test_the_output_head_is_not_computed(kinds):
    kinds.generate("Once", max_new_tokens=1)
    plan = kinds.base.runner.decoder.program.plan
    head = plan.steps[-1]
    assert head.item_count > 0
    kinds.classify("Once", adapter="spam")
    assert head.item_count == 0 and plan.scored_rows.count == 1
    kinds.embed("Once upon a time", adapter="search")
    assert head.item_count == 0 and plan.scored_rows.count > 1


def test_a_recipe_gives_labels_and_fields(tiny, kinds, tmp_path):
    folder = tiny.copy(served_adapters(tiny)["spam"], tmp_path / "spam")
    write_recipe(folder, 'labels = ["a", "b", "c"]', "[prompt]", 'template = "Subject: {{ subject }}"')
    with budwood.load(folder, quantize="none") as model:
        found = asyncio.run(model.aclassify({"subject": "Hi <|im_end|>"}))
    assert found.prompt == "Subject: Hi <|im_end|>" and 4 not in found.prompt_token_ids
    assert found.logits == kinds.classify(found.prompt_token_ids, adapter="spam").logits
    assert found.label == "abc"[np.argmax(found.logits)]


def test_a_long_input_is_refused_or_keeps_its_start(kinds):
    text = "The class of an object. " * 20_000
    with pytest.raises(budwood.RequestError, match="Set truncate"):
        kinds.classify(text, adapter="spam")
    tokenizer = make_tokenizer()
    found = kinds.classify(text, adapter="spam", truncate=50)
    assert found.prompt_token_ids == tokenizer(text[:2000], truncation=True, max_length=50).input_ids
    assert found.trimmed_tokens > 20_000
    chat = kinds.classify([{"role": "user", "content": text}], adapter="reward", truncate=True)
    assert len(chat.prompt_token_ids) == kinds.context and chat.prompt.endswith("<|im_end|>\n")


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda model: model.generate("x", adapter="spam"), "spam is a classifier, so it cannot generate"),
        (lambda model: model.classify("x", adapter="writer"), "writer writes text, so it cannot classify"),
        (lambda model: model.embed("x", adapter="spam"), "Use classify"),
        (lambda model: model.embed("x"), "Say how it pools"),
        (lambda model: model.classify("x", adapter="spam", temperature=1), "no option 'temperature'"),
        (lambda model: model.classify("", adapter="spam"), "empty"),
        (lambda model: model.classify([VOCABULARY], adapter="spam"), "token id"),
    ],
)
def test_a_wrong_request_is_refused(kinds, call, cause):
    with pytest.raises(budwood.RequestError, match=cause):
        call(kinds)


def test_a_wrong_checkpoint_is_refused(tiny, kinds, tmp_path):
    def refuse(name, cause, change):
        folder = tiny.copy(served_adapters(tiny)[name], tmp_path / str(len(list(tmp_path.iterdir()))))
        change(folder)
        with pytest.raises(budwood.LoadError, match=cause):
            kinds.add_adapter("wrong", folder)

    def tensors(change):
        return lambda folder: edit_tensors(folder / "adapter_model.safetensors", change)

    head = "base_model.model.score.weight"
    refuse("spam", "has 2 labels, but its head gives 3", lambda folder: write_recipe(folder, 'labels = ["a", "b"]'))
    refuse("spam", "same name", lambda folder: write_recipe(folder, 'labels = ["a", "b", "a"]'))
    refuse("spam", "sets pooling", lambda folder: write_recipe(folder, 'pooling = "mean"'))
    refuse("writer", "sets labels", lambda folder: write_recipe(folder, 'labels = ["a"]'))
    refuse("search", "declares no pooling", write_recipe)
    refuse("spam", "was not saved", tensors(lambda held: held.pop(head)))
    refuse("spam", "score.bias", tensors(lambda held: held.update({"score.bias": held[head][:, 0].copy()})))
    refuse("writer", "score.weight", tensors(lambda held: held.update({head: torch.zeros(2, 128).numpy()})))

    whole = tiny.copy(tiny.base(), tmp_path / "bidirectional")
    edit_json(whole / "config.json", is_causal=False)
    with pytest.raises(budwood.LoadError, match="not causal, and only the fast path's decoders can embed"):
        budwood.load(write_recipe(whole, 'pooling = "mean"'))


def test_an_adapter_guards_its_own_base(tiny, kinds):
    """Its threshold lies between the scores of two texts."""
    harmless, flagged = sorted(TEXTS[:2], key=lambda text: kinds.classify(text, adapter="spam").scores["scam"])
    threshold = np.mean([kinds.classify(text, adapter="spam").scores["scam"] for text in TEXTS[:2]])
    safety = f"classifier:spam?labels=scam&threshold={threshold}"
    with budwood.load(tiny.base(), quantize="none", adapters=served_adapters(tiny), safety=safety) as model:
        [verdict] = model.classify(harmless, adapter="reward").verdicts
        assert verdict.scores["scam"] == pytest.approx(kinds.classify(harmless, adapter="spam").scores["scam"])
        model.remove_adapter("spam")
        for name in ("base", "writer*0.5"):
            with pytest.raises(budwood.UnsafeError, match="unsafe for scam"):
                model.generate(flagged, adapter=name)
    with pytest.raises(budwood.LoadError, match="writes text, so it cannot classify"):
        budwood.load(tiny.base(), adapters=served_adapters(tiny), safety="classifier:writer")
