"""Embedding models, against sentence-transformers and PEFT."""

import json

import numpy as np
import pytest
import torch
from peft import LoraConfig
from sentence_transformers import SentenceTransformer
from sentence_transformers.base.modules import Dense, Normalize, Transformer
from sentence_transformers.sentence_transformer.modules import Pooling
from support.edits import edit_json
from support.readouts import TEXTS, embedding_adapter, run, write_recipe
from support.tiny import BOS, EOS, make_tokenizer
from tokenizers import processors

import budwood

HIDDEN = 128
PROMPTS = {"query": "Find the text on: ", "document": ""}
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def plain_base(tiny):
    """As embedding models are published: its tokenizer adds EOS, and has no chat template."""
    folder = tiny.copy(tiny.base(), tiny.folder / "for-embeddings")
    tokenizer = make_tokenizer()
    tokenizer.chat_template = None
    special_tokens = [("<s>", BOS), ("</s>", EOS)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", None, special_tokens)
    (folder / "chat_template.jinja").unlink()
    tokenizer.save_pretrained(folder)
    return folder


def save(base, folder, *modules, lora=False, **options):
    torch.manual_seed(0)
    model = SentenceTransformer(modules=[Transformer(str(base), max_seq_length=300), *modules], **options)
    if lora:
        model.add_adapter(
            LoraConfig(task_type="FEATURE_EXTRACTION", target_modules="all-linear", init_lora_weights=False)
        )
    model.save(str(folder), create_model_card=False)
    return SentenceTransformer(str(folder))


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=2e-4)


@pytest.mark.parametrize("include_prompt", [True, False])
def test_every_pooling(plain_base, tmp_path, include_prompt):
    pooling = Pooling(HIDDEN, Pooling.POOLING_MODES, include_prompt=include_prompt)
    reference = save(plain_base, tmp_path, pooling, prompts=PROMPTS, default_prompt_name="query")
    with budwood.load(tmp_path, quantize="none") as model:
        assert not model.base.has_head
        assert_close(model.embed(TEXTS), reference.encode(TEXTS))
        assert_close(model.embed(TEXTS[0], prompt_name="document"), reference.encode_document(TEXTS[0]))
        long = "Some words. " * 200
        with pytest.raises(budwood.RequestError, match="room for 300 tokens"):
            model.embed(long)
        assert_close(model.embed(long, truncate=True), reference.encode(long))


def test_a_lora_with_dense_layers_shares_a_base_that_writes(plain_base, tmp_path):
    modules = Pooling(HIDDEN, "lasttoken"), Dense(HIDDEN, 40), Dense(40, 24, False, None), Normalize()
    reference = save(plain_base, tmp_path, *modules, lora=True)
    with budwood.load(plain_base, quantize="none", adapters={"search": tmp_path}) as model:
        assert_close(model.embed(TEXTS, adapter="search"), reference.encode(TEXTS))
        expected = reference.encode(TEXTS, truncate_dim=8)
        expected /= np.linalg.norm(expected, axis=1, keepdims=True)
        assert_close(model.embed(TEXTS, adapter="search", dimensions=8), expected)
        assert model.embed([], adapter="search").shape == (0, 24)
        assert model.embed([], adapter="search", dimensions=5).shape == (0, 5)
        assert model.generate("Once", max_new_tokens=2, ignore_eos=True).token_ids
        with pytest.raises(budwood.RequestError, match="this model gives 24"):
            model.embed("x", adapter="search", dimensions=25)


def test_with_a_chat_template_texts_become_chats(tiny, tmp_path):
    reference = save(tiny.base(), tmp_path, Pooling(HIDDEN, "mean"), prompts=PROMPTS)
    with budwood.load(tmp_path, quantize="none") as model:
        assert_close(model.embed(TEXTS), reference.encode(TEXTS))
        assert_close(model.embed(TEXTS, prompt_name="query"), reference.encode_query(TEXTS))


def test_older_folders_and_what_is_refused(plain_base, tmp_path):
    save(plain_base, tmp_path, Pooling(HIDDEN, "mean"), Normalize())
    modules = json.loads((tmp_path / "modules.json").read_text())
    for module in modules:
        module["type"] = "sentence_transformers.models." + module["type"].rpartition(".")[2]
    (tmp_path / "modules.json").write_text(json.dumps(modules))
    old = {"word_embedding_dimension": HIDDEN, "pooling_mode_mean_tokens": False, "pooling_mode_lasttoken": True}
    (tmp_path / "1_Pooling" / "config.json").write_text(json.dumps(old))
    (tmp_path / "sentence_bert_config.json").write_text('{"max_seq_length": 512, "do_lower_case": false}')
    with budwood.load(tmp_path, quantize="none") as model:
        assert_close(model.embed(TEXTS), SentenceTransformer(str(tmp_path)).encode(TEXTS))

    edit_json(tmp_path / "sentence_bert_config.json", do_lower_case=True)
    with pytest.raises(budwood.LoadError, match="do_lower_case"):
        budwood.load(tmp_path, quantize="none")
    for content, cause in ((modules[:1], "has the modules Transformer"), ([{}], "bad value")):
        (tmp_path / "modules.json").write_text(json.dumps(content))
        with pytest.raises(budwood.LoadError, match=cause):
            budwood.load(tmp_path, quantize="none")


def test_a_feature_extraction_adapter_pools_as_its_recipe_says(tiny, tmp_path):
    reference = embedding_adapter(tiny.base(), tmp_path)
    states = run(reference, make_tokenizer()(TEXTS[2]).input_ids).last_hidden_state[0]
    for pooling, expected in (("lasttoken", states[-1]), ("mean", states.mean(0))):
        with budwood.load(write_recipe(tmp_path, f'pooling = "{pooling}"'), quantize="none") as model:
            assert_close(model.embed(TEXTS[2]), expected)
