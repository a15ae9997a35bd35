"""Strengths and blends, against PEFT with those adapters active and scaled."""

import time
import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from peft.tuners.lora import LoraLayer
from support import oracle
from support.commands import paused
from support.readouts import served_adapters, write_recipe

import budwood
from budwood.finetunes.blend_names import read_blend
from budwood.finetunes.blends import KEPT_BLENDS

IDS = [1, 300, 5, *range(7, 400, 9)]
pytestmark = pytest.mark.filterwarnings("ignore")


def peft_logits(base, strengths):
    """`strengths` are by folder."""
    first, *others = strengths
    model = oracle.reference(base, first)
    names = ["default", *(f"other{place}" for place in range(len(others)))]
    for name, folder in zip(names[1:], others, strict=True):
        model.load_adapter(folder, name)
    for layer in model.modules():
        if isinstance(layer, LoraLayer):
            layer.set_adapter(names)
            for name, strength in zip(names, strengths.values(), strict=True):
                layer.set_scale(name, strength)
    return oracle.logits(model.eval(), IDS)


@pytest.mark.parametrize(
    ("family", "strengths"),
    [
        ("llama", {"plain": 0.5}),
        ("llama", {"plain": 1, "rslora": -1, "subset": 0.3, "embedding": 2}),
        ("llama/tied", {"biases": 0.5, "patterns": 0.7}),
        ("llama", {"saved": 0.5, "regex": 1.5}),
        ("llama", {"tokens": 0.25, "plain": 1}),
        ("phi3", {"plain": 0, "rslora": 0.5}),
        ("qwen3_moe", {"experts": 0.5}),
        ("gpt_neox", {"plain": 0.5, "rslora": -1}),  # the second runner
    ],
)
def test_a_blend_is_pefts(tiny, family, strengths):
    folders = {kind: tiny.adapter(kind, family) for kind in strengths}
    expected = peft_logits(tiny.base(family), {folders[kind]: strength for kind, strength in strengths.items()})
    name = "+".join(kind if strength == 1 else f"{kind}*{strength}" for kind, strength in strengths.items())
    with budwood.load(tiny.base(family), quantize="none", adapters=folders) as model:
        unblended = [model.logits(IDS, kind) for kind in folders]
        assert oracle.kl(expected, model.logits(IDS, name)) < 1e-7
        assert min(oracle.kl(expected, logits) for logits in unblended) > 1e-3
        assert all(np.array_equal(model.logits(IDS, kind), one) for kind, one in zip(folders, unblended, strict=True))


def test_experts_loras_add_up(tiny):
    adapters = dict.fromkeys("ab", tiny.adapter("experts", "qwen3_moe"))
    with budwood.load(tiny.base("qwen3_moe"), quantize="none", adapters=adapters) as model:
        assert oracle.kl(model.logits(IDS, "a"), model.logits(IDS, "a*1.5+b*-0.5")) < 1e-7


@given(st.lists(st.tuples(st.sampled_from(["a", "me/b-1.5", "c d"]), st.floats(-10, 10)), min_size=1, max_size=8))
def test_a_name_reads_back(parts):
    assert read_blend("+".join(f"{name}*{strength!r}" for name, strength in parts), lambda _: False) == parts


def test_an_exact_name_wins_and_blends_are_cached_apart(tiny):
    adapters = {"a": tiny.adapter("plain"), "a*2": tiny.adapter("rslora"), "c++": tiny.adapter("plain")}
    with budwood.load(tiny.base(), quantize="none", adapters=adapters) as model:
        get = model.adapters.get
        assert get("a*2").source.folder == tiny.adapter("rslora")
        assert get("c++*0.5").adapter is get("a*.50").adapter is get("a*0.25 + a*0.25").adapter
        assert get("a*1").adapter is get("a").adapter
        names = ("a", "a*0.5", "a*0.25", "a*0.5")
        results = [model.generate(IDS, adapter=name, max_new_tokens=1) for name in names]
        assert [(one.adapter, one.cached_tokens) for one in results] == list(zip(names, (0, 0, 0, 32), strict=True))
        before = model.logits(IDS, "a*0.5")
        model.add_adapter("a", tiny.adapter("subset"))
        assert not np.array_equal(before, model.logits(IDS, "a*0.5"))


def test_many_strengths_hold_little_memory(tiny):
    with budwood.load(tiny.base(), adapters={"a": tiny.adapter("subset")}) as model:
        blends = [weakref.ref(model.adapters.get(f"a*{step / 100}").adapter) for step in range(3 * KEPT_BLENDS)]
        assert sum(blend() is not None for blend in blends) == KEPT_BLENDS
        size = model.adapters.get("a").adapter.nbytes
    with budwood.load(tiny.base(), adapters={"a": tiny.adapter("subset")}, adapter_memory=2 * size) as model:
        with paused(model):
            streams = [model.stream("Once", adapter=name, max_new_tokens=2) for name in ("a*0.1", "a*0.2")]
            with pytest.raises(budwood.BusyError):
                model.adapters.get("a*0.3")
        while streams:
            streams.pop().wait()
        for step in range(20):
            model.generate("Once", adapter=f"a*{step / 100}", max_new_tokens=2)


def test_a_request_that_has_ended_leaves_its_room_to_the_next_blend(tiny):
    with budwood.load(tiny.base(), adapters={"a": tiny.adapter("subset")}) as model:
        size = model.adapters.get("a").adapter.nbytes
    with budwood.load(tiny.base(), adapters={"a": tiny.adapter("subset")}, adapter_memory=size) as model:
        model.engine.speculation.guess = lambda _: time.sleep(0.05)  # this follows the delivery of the last token
        for name in ("a*0.1", "a*0.2", "a*0.3"):
            assert model.generate("Once", adapter=name, max_new_tokens=1).adapter == name


def test_the_first_gives_the_prompt_and_all_give_their_rules(tiny, tmp_path):
    first, second = (tiny.copy(tiny.adapter(kind), tmp_path / kind) for kind in ("plain", "rslora"))
    write_recipe(first, "[prompt]", 'template = "Q: {{ text }}"', 'string = "text"')
    guard = f'safety = ["classifier:{served_adapters(tiny)["spam"]}?threshold=1"]'
    rules = ["[prompt]", "max_tokens = 20", "[generation]", 'bad_words = ["e"]', "[limits]", "max_new_tokens = 9"]
    write_recipe(second, guard, *rules)
    with budwood.load(tiny.base(), adapters={"first": first, "second": second}) as model:
        result = model.generate(
            "Hi", adapter="first+second*0", max_new_tokens=50, ignore_eos=True, temperature=1, seed=0
        )
        assert (result.prompt, len(result.token_ids), len(result.verdicts)) == ("Q: Hi", 9, 2)
        assert "e" not in result.text and "e" in model.generate("Hi", adapter="first", temperature=1, seed=0).text
        with pytest.raises(budwood.RequestError, match="room for 20 tokens"):
            model.generate("Hi " * 30, adapter="first+second*0")


def test_a_classifier_keeps_its_head(kinds):
    own, blended = (kinds.classify("Once", adapter=name) for name in ("spam", "spam+writer*0.5"))
    assert list(blended.scores) == list(own.scores) and blended.logits != own.logits
    assert kinds.classify("Once", adapter="spam+writer*0").logits == pytest.approx(own.logits, abs=1e-5)


@pytest.fixture(scope="module")
def pantry(tiny):
    adapters = {kind: tiny.adapter(kind) for kind in ("dora", "saved", "saved-embedding", "grown", "tokens")}
    with budwood.load(tiny.base(), adapters=adapters | served_adapters(tiny) | {"again": adapters["tokens"]}) as model:
        yield model


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("dora*0.5", "it is a DoRA"),
        ("saved+saved-embedding", "saved a weight of its own for embed_tokens"),
        ("tokens+again", "both have trained the token"),
        ("writer+grown", "different tokenizers"),
        ("spam+reward", "a head of its own"),
        ("writer+search", "only search can embed"),
        ("base*0.5", "is no adapter"),
        ("writer+writter", "no adapter 'writter'"),
        ("writer+", "no adapter ''"),
        ("writer*nan", "a number from -10 to 10"),
        ("writer*11", "a number from -10 to 10"),
        ("+".join(["writer"] * 9), "at most 8 parts"),
    ],
)
def test_what_cannot_be_added_is_refused(pantry, name, cause):
    with pytest.raises(budwood.RequestError, match=cause):
        pantry.adapters.get(name)


def test_files_that_changed_are_not_blended(tiny, pantry, tmp_path):
    folder = tiny.copy(tiny.adapter("plain"), tmp_path / "moving")
    pantry.add_adapter("moving", folder)
    for file in tiny.adapter("rslora").iterdir():
        (folder / file.name).write_bytes(file.read_bytes())
    with pytest.raises(budwood.LoadError, match="have changed since it was loaded"):
        pantry.adapters.get("moving*0.5")
