"""Tokenizers and configs are read as transformers read them in training, whatever was loaded before."""

import base64
import json

import pytest
from safetensors.torch import load_file, save_file
from support import oracle
from support.edits import edit_json
from support.tiny import make_tokenizer, train
from tokenizers import Regex, normalizers, pre_tokenizers
from transformers import AutoTokenizer

import budwood
from budwood.checkpoints.description import describe
from budwood.checkpoints.locate import locate
from budwood.text.codec import Codec

TEXTS = ["Hello the object.\n\nThe type", " the value", "<s>the name<|im_end|> of 1234"]
pytestmark = pytest.mark.filterwarnings("ignore")


def save_with_own_rules(folder, style):
    """As Phi-4 and Phi-3 are: tokenizer.json has rules that the class in tokenizer_config.json lacks."""
    tokenizer = make_tokenizer(style)
    rules = tokenizer.backend_tokenizer
    if style == "bytes":
        split = pre_tokenizers.Split(Regex(r"\p{L}{1,3}|\s+|[^\s\p{L}]+"), "isolated")
        rules.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    else:
        rules.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        rules.pre_tokenizer = None
    tokenizer.save_pretrained(folder)
    edit_json(
        folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer" if style == "bytes" else "LlamaTokenizer"
    )


@pytest.mark.parametrize("style", ["bytes", "pieces"])
def test_an_adapters_tokenizer_gives_the_ids_of_training(tiny, tmp_path, style):
    base = tiny.copy(tiny.base("phi3"), tmp_path / "base")
    save_with_own_rules(base, style)
    same, grown = (tiny.copy(tiny.adapter(kind, "phi3"), tmp_path / kind) for kind in ("plain", "grown"))
    save_with_own_rules(same, style)
    original, changed = AutoTokenizer.from_pretrained(base), AutoTokenizer.from_pretrained(base)
    changed.add_tokens(["<SQL>"])
    changed.pad_token, changed.chat_template = "</s>", "{{ messages[0].content }}"
    changed.save_pretrained(grown)
    named_class = json.loads((base / "tokenizer_config.json").read_text())["tokenizer_class"]
    edit_json(grown / "tokenizer_config.json", tokenizer_class=named_class)  # as transformers 4 saved it
    texts = [*TEXTS, "a <SQL> the"]
    assert AutoTokenizer.from_pretrained(same)(texts).input_ids != original(texts).input_ids  # the trap is set
    with budwood.load(base) as model:
        edit_json(base / "config.json", model_type="llama")  # what counts is the config that is served
        for folder, tokenizer in ((same, original), (grown, changed)):
            model.add_adapter("a", folder)
            codec = model.adapters.get("a").language.codec
            assert [codec.encode(text) for text in texts] == tokenizer(texts, add_special_tokens=False).input_ids


def test_one_adapter_is_described_anew_for_each_kind_of_base(tiny, tmp_path):
    save_with_own_rules(folder := tiny.copy(tiny.adapter("plain"), tmp_path / "a"), "bytes")
    phi3, llama = (describe(locate(folder), base=describe(locate(tiny.base(name)))) for name in ("phi3", "llama"))
    assert json.loads(phi3.tokenizer)["pre_tokenizer"]["type"] == "Sequence"
    assert json.loads(llama.tokenizer)["pre_tokenizer"]["type"] == "ByteLevel"


def test_bases_with_one_tokenizer_keep_their_own_end_tokens(tiny, model, tmp_path):
    base, adapter = tiny.copy(tiny.base(), tmp_path / "base"), tiny.copy(tiny.adapter("plain"), tmp_path / "a")
    edit_json(base / "config.json", eos_token_id=77)
    (adapter / "generation_config.json").write_text('{"top_k": 5}')
    with budwood.load(adapter, base=base) as other:
        assert 77 in other.adapters.main.end_ids - model.adapters.main.end_ids


def test_dora_scales_follow_the_tying_of_the_base(tiny, tmp_path):
    """With tied weights, the saved embedding is also the head that DoRA measures."""
    base, adapter = tiny.copy(tiny.base(), tmp_path / "base"), tmp_path / "a"
    weights = load_file(base / "model.safetensors")
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
    save_file(weights, base / "model.safetensors")
    trained = train(oracle.reference(base), {"target_modules": ["lm_head"], "use_dora": True})
    trained.save_pretrained(adapter, save_embedding_layers=False)
    saved = {"base_model.model.model.embed_tokens.weight": weights["lm_head.weight"].flip(0) * 2}
    save_file(load_file(adapter / "adapter_model.safetensors") | saved, adapter / "adapter_model.safetensors")
    for tied in (False, True):
        edit_json(base / "config.json", tie_word_embeddings=tied)
        with budwood.load(adapter, quantize="none") as model:
            assert oracle.kl(oracle.logits(oracle.reference(base, adapter), [1, 9]), model.logits([1, 9])) < 1e-7


def test_a_tokenizer_file_that_its_config_names(tiny, tmp_path):
    base = tiny.copy(tiny.base(), tmp_path / "base")
    edit_json(base / "tokenizer_config.json", fast_tokenizer_files=["tokenizer.4.0.0.json"])
    for style in ("bytes", "pieces"):
        make_tokenizer(style).backend_tokenizer.save(str(base / "tokenizer.4.0.0.json"))
        expected = AutoTokenizer.from_pretrained(base).get_vocab()
        assert json.loads(describe(locate(base)).tokenizer)["model"]["vocab"] == expected


def test_what_trusted_code_gives_is_never_stale(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    base = tiny.copy(tiny.base(), tmp_path / "base")
    edit_json(base / "config.json", model_type="own", auto_map={"AutoConfig": "own.Config"})
    for path in base.glob("tokenizer*"):
        path.unlink()
    for value in (1, 22):
        (base / "own.py").write_text(
            "from transformers import LlamaConfig\nclass Config(LlamaConfig):\n    model_type = 'own'\n"
            f"    def to_dict(self):\n        return super().to_dict() | {{'value': {value}}}\n"
        )
        assert describe(locate(base), remote_code=True).config["value"] == value


def save_tekken(folder, controls):
    """Its 30 control tokens come first, then the bytes, then "th" and "the". "he" is beyond the vocabulary's size."""
    pieces = [bytes([byte]) for byte in range(256)] + [b"th", b"the", b"he"]
    tekken = {
        "config": {"pattern": r"\p{L}+|.", "default_vocab_size": 30 + 258, "default_num_special_tokens": 30},
        "vocab": [{"rank": rank, "token_bytes": base64.b64encode(piece).decode()} for rank, piece in enumerate(pieces)],
    }
    if controls:
        tekken["special_tokens"] = [{"rank": rank, "token_str": text} for rank, text in enumerate(controls)]
    (folder / "tekken.json").write_text(json.dumps(tekken), "utf-8-sig")


@pytest.fixture
def with_mistral_common(tmp_path, monkeypatch):
    """transformers finds it installed, and importing it fails."""
    packages = tmp_path / "packages"
    (packages / "mistral_common-9.0.dist-info").mkdir(parents=True)
    (packages / "mistral_common-9.0.dist-info/METADATA").write_text("Name: mistral_common\nVersion: 9.0\n")
    (packages / "mistral_common.py").write_text("raise SystemExit('mistral-common was imported')")
    monkeypatch.setenv("PYTHONPATH", str(packages), prepend=":")


@pytest.mark.parametrize(
    ("controls", "instruction_id"), [(None, 3), (["<unk>", "<s>", "</s>", "<pad>", "[INST]"], 4)], ids=["old", "new"]
)
def test_a_folder_with_only_tekken(tmp_path, with_mistral_common, controls, instruction_id):
    (tmp_path / "config.json").write_text('{"model_type": "mistral3"}')
    (tmp_path / "params.json").write_text("never read")
    save_tekken(tmp_path, controls)
    description = describe(locate(tmp_path))
    codec = Codec(description)
    expected = [1, instruction_id, 30 + 257, *(30 + byte for byte in b" he")]
    assert codec.framed(codec.encode("[INST]the he")) == expected
    assert codec.eos_id == 2
    assert description.chat_templates == {}


def test_tokenizer_json_comes_before_tekken_and_a_processor_may_keep_the_template(tmp_path, with_mistral_common):
    (tmp_path / "config.json").write_text('{"model_type": "mistral3"}')
    tokenizer = make_tokenizer()
    tokenizer.chat_template = None
    tokenizer.save_pretrained(tmp_path)
    save_tekken(tmp_path, None)
    (tmp_path / "processor_config.json").write_text('{"chat_template": "{{ messages }}"}')
    description = describe(locate(tmp_path))
    expected = AutoTokenizer.from_pretrained(tmp_path)(TEXTS, add_special_tokens=False).input_ids
    assert [Codec(description).encode(text) for text in TEXTS] == expected
    assert description.chat_templates == {"default": "{{ messages }}"}
