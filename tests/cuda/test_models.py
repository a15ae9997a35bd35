"""The whole back end under the engine, against transformers and PEFT."""

from functools import partial
from itertools import product

import numpy as np
import pytest
import torch
from support import oracle
from support.readouts import served_adapters
from support.tiny import ADAPTERS, BASES, BASES_ONLY_ON_CPU, VOCABULARY

import budwood
from budwood.backends.interface import Chunk
from budwood.checkpoints.description import describe
from budwood.checkpoints.locate import locate
from budwood.decoder.architecture import Architecture
from budwood.decoder.transformer import forward
from budwood.errors import UnsupportedError

IDS = [1, 7, 300, 5, 9, *np.random.default_rng(0).integers(5, VOCABULARY, 150).tolist()]
SHORT = IDS[:40]  # past a page, and past the windows
load = partial(budwood.load, device="cuda", quantize="none", kv_memory="8MB")
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def llama(tiny):
    """Its graphs are captured before any adapter is loaded."""
    with load(tiny.base("llama/tied"), speculate=False) as model:
        for kind in ADAPTERS:
            model.add_adapter(kind, tiny.adapter(kind, "llama/tied"))
        yield model


@pytest.mark.parametrize("family", [name for name in BASES if name not in ("gpt_neox", *BASES_ONLY_ON_CPU)])
def test_family_with_an_adapter(tiny, family):
    expected = oracle.logits(oracle.reference(tiny.base(family), tiny.adapter("dora", family)), SHORT)
    with load(tiny.adapter("dora", family)) as model:
        assert model.base.is_fast_path
        assert oracle.kl(expected, model.logits(SHORT)) < 1e-7


@pytest.mark.parametrize("family", BASES_ONLY_ON_CPU)
def test_a_family_that_the_kernels_cannot_run_is_declined(tiny, family):
    from budwood.backends.cuda.survey import Survey

    with pytest.raises(UnsupportedError):
        forward(Architecture(describe(locate(tiny.base(family))).config, family), Survey())


def test_a_declined_model_takes_the_next_path_with_one_line(tiny, caplog):
    expected = oracle.logits(oracle.reference(tiny.base("granitemoe")), SHORT)
    with load(tiny.base("granitemoe")) as model:
        assert oracle.kl(expected, model.logits(SHORT)) < 1e-7
    [line] = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert "for which budwood has no GPU kernels, so it runs through transformers" in line


@pytest.mark.parametrize("kind", ADAPTERS)
def test_adapter_kind(tiny, llama, kind):
    grow = ADAPTERS[kind].get("grow", 0)
    ids = [*range(VOCABULARY, VOCABULARY + grow)[:3], *IDS[:12]]
    reference = oracle.reference(tiny.base("llama/tied"), tiny.adapter(kind, "llama/tied"), grow and VOCABULARY + grow)
    assert oracle.kl(oracle.logits(reference, ids), llama.logits(ids, kind)) < 1e-7


def test_a_long_prompt_and_its_beams(tiny, llama):
    expected = oracle.generate(oracle.reference(tiny.base("llama/tied")), IDS, max_new_tokens=3, num_beams=2)
    assert llama.generate(IDS, max_new_tokens=3, num_beams=2).token_ids == expected[0]


@pytest.mark.parametrize("sampling", [{}, {"temperature": 2, "top_k": 64, "top_p": 0.9}])
def test_a_mixed_batch_gives_what_the_cpu_gives(tiny, llama, sampling):
    names = ["base", "plain", "rslora", "saved", "grown-head"]
    options = {"adapter": names, "max_new_tokens": 2, "seed": 1, "ignore_eos": True, **sampling}
    with load(tiny.base("llama/tied"), device="cpu") as cpu:
        for kind in names[1:]:
            cpu.add_adapter(kind, tiny.adapter(kind, "llama/tied"))
        ours, theirs = ([r.token_ids for r in m.generate_many([IDS[:3]] * 5, **options)] for m in (llama, cpu))
    assert ours == theirs


def test_the_empty_step_before_a_capture_disturbs_no_page(llama):
    from budwood.backends.cuda.graphs import padded_shape

    plan, before = llama.base.runner.decoder.program.plan, llama.generate(SHORT, max_new_tokens=1, logprobs=0)
    plan.batch.describe(chunks=[], tables=[], rows=2)
    for has_adapters, step in product((False, True), plan.body_steps + plan.head_steps):
        step(padded_shape(2, has_adapters))
    after = llama.generate(SHORT, max_new_tokens=1, logprobs=0)
    assert after.cached_tokens and after.scores[0].logprob == pytest.approx(before.scores[0].logprob, abs=1e-4)


def test_logits_leave_the_card_only_when_needed(llama, monkeypatch):
    from budwood.backends.cuda.backend import GpuRows

    fetched, fetch = [], GpuRows.__getitem__
    monkeypatch.setattr(GpuRows, "__getitem__", lambda *given: fetched.append(1) or fetch(*given))
    first = llama.generate([9], max_new_tokens=1).token_ids
    llama.generate([9], max_new_tokens=2, temperature=0.7, num_return_sequences=2, stop=["x"])
    assert not fetched
    assert llama.generate([9], max_new_tokens=1, bad_words_ids=[first]).token_ids != first and fetched


def test_only_rows_that_need_logits_go_through_the_head(tiny, kinds, monkeypatch):
    from budwood.backends.cuda.graphs import Graphs

    rows = []
    with load(tiny.base(), adapters=served_adapters(tiny), speculate=False) as model:
        decoder = model.base.runner.decoder
        run = partial(Graphs.run, decoder.program._head)
        monkeypatch.setattr(decoder.program._head, "run", lambda shape: rows.append(shape.rows) or run(shape))
        ours, theirs = (one.embed(["An object"], adapter="search") for one in (model, kinds))
        assert np.allclose(ours, theirs, atol=1e-5) and not rows

        base = model.base.runner.open(decoder.base, tenant="")
        search = model.base.runner.open(model.adapters.get("search").adapter, tenant="")
        assert base.reserve(5) and search.reserve(5)
        mixed = [Chunk(search, IDS[:5], scored_rows=5, needs_states=True), Chunk(base, IDS[:5], scored_rows=2)]
        _, logits = model.base.runner.forward(mixed)
        assert np.allclose(logits.scores, kinds.logits(IDS[:5])[-2:], atol=1e-4) and rows == [2]


@pytest.mark.parametrize("kind", ["int8", "int4", "nf4", "fp4", "auto"])
def test_16_bit_activations_cost_little(tiny, kind):
    """The reference holds the values that the codes stand for."""
    reference = oracle.reference(tiny.base(), tiny.adapter("plain"))
    with load(tiny.adapter("plain"), quantize=kind) as model:
        weights, inner = model.base.runner.decoder.weights, reference.get_base_model()
        for module in weights.architecture.modules.projections:
            dense = np.concatenate([values for _, values in weights.dense(module)])
            (inner if module == "lm_head" else inner.model).get_submodule(module).weight.data = torch.tensor(dense)
        assert oracle.kl(oracle.logits(reference, IDS[:16]), model.logits(IDS[:16])) < 0.005
        assert "float16" in model.base.device and model.quantize == kind.replace("auto", "none")


def test_the_size_of_the_card_decides(tiny, monkeypatch):
    from budwood.backends.cuda.gpu import Gpu

    monkeypatch.setattr(Gpu, "free_memory", lambda _: 700_000)
    monkeypatch.setattr(Gpu, "others_memory", lambda _: 0)
    with load(tiny.base(), quantize="auto", kv_memory=None) as model:
        assert (model.quantize, model.statistics().kv_pages) == ("nf4", 350_000 // (32 * 2 * 2 * 64 * 2))
    with pytest.raises(budwood.LoadError, match=r"but 0\.7 MB is free"):
        load(tiny.base())
    monkeypatch.setattr(Gpu, "others_memory", lambda _: 10**9)
    with load(tiny.base()) as model:
        assert not model.base.is_fast_path
