"""What goes wrong on a card, at the start and in a step. Each failure is injected."""

import gc
import sys
import threading
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.kernel_cases import allocate, linear_of, matrix, normal

import budwood
from budwood.backends.interface import Chunk, PartPatch, Places
from budwood.loading import devices

CUBLAS = RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")
FAULT = RuntimeError("CUDA error: an illegal memory access was encountered\nand some advice")
load = partial(budwood.load, device="cuda", quantize="none", kv_memory="8MB", speculate=False)
pytestmark = pytest.mark.filterwarnings("ignore")


def raising(error):
    def fail(*_, **__):
        raise error

    return fail


def warnings_in(caplog):
    return [record.message for record in caplog.records if record.levelname == "WARNING"]


@pytest.fixture
def cuda():
    """The back end's modules, which may be imported only once Triton's mode is set."""
    from budwood.backends.cuda import gpu, launches, recorder, selfcheck

    return SimpleNamespace(Gpu=gpu.Gpu, gpu=gpu, launches=launches, recorder=recorder, selfcheck=selfcheck)


@pytest.fixture
def small(tiny):
    return tiny.base(num_hidden_layers=1)


@pytest.fixture
def card(cuda, monkeypatch):
    """The interpreter passes for a card, so `auto` takes it and the self-check runs."""
    if not cuda.gpu.INTERPRETED:
        pytest.skip("it fakes what a real card would answer")
    monkeypatch.setattr(devices, "_gpu_is_present", lambda: True)
    monkeypatch.setattr(cuda.selfcheck, "STEPS", ((3, 2), (1, 0)))
    monkeypatch.setattr(cuda.Gpu, "is_real", True)
    monkeypatch.setattr(cuda.gpu, "_side_stream", lambda: None)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: SimpleNamespace(synchronize=lambda: None))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (10**9, 10**9))


def wrong_norm(cuda, patch):
    norm = cuda.launches.norm
    patch.setattr(cuda.launches, "norm", lambda *given, **named: norm(*given, **named | {"epsilon": 1.0}))


START_FAILURES = {
    "disagrees with PyTorch": wrong_norm,
    "failed on the model: RuntimeError: CUDA error: an illegal": lambda cuda, patch: patch.setattr(
        cuda.Gpu, "upload", raising(FAULT)
    ),
    "failed on the CUDA graphs: RuntimeError": lambda cuda, patch: patch.setattr(cuda.Gpu, "capture", raising(FAULT)),
    "failed on a step: RuntimeError: CUDA error: CUBLAS": lambda cuda, patch: patch.setattr(
        torch.Tensor, "float", raising(CUBLAS)
    ),
    "no memory left for the count": lambda cuda, patch: patch.setattr(
        torch.cuda, "mem_get_info", raising(torch.OutOfMemoryError())
    ),
    "but 0.1 MB is free": lambda cuda, patch: patch.setattr(torch.cuda, "mem_get_info", lambda _: (10**5, 10**9)),
}


@pytest.mark.parametrize("reason", START_FAILURES)
def test_auto_says_why_and_takes_the_cpu_where_cuda_refuses(small, cuda, card, monkeypatch, caplog, reason):
    START_FAILURES[reason](cuda, monkeypatch)
    with pytest.raises(budwood.LoadError, match=reason) as refusal:
        load(small)
    with load(small, device="auto") as model, load(small, device="cpu") as cpu:
        assert model.base.device == cpu.base.device
        assert np.array_equal(model.logits([9, 8]), cpu.logits([9, 8]))
    assert warnings_in(caplog) == [f"There is a GPU, but the model runs on the CPU. {refusal.value}"]
    assert "\n" not in str(refusal.value)


def test_auto_keeps_a_card_that_passes(small, cuda, card, caplog):
    with load(small, device="auto") as model:
        assert model.base.device.startswith(cuda.Gpu.find().name) and not warnings_in(caplog)


def test_auto_takes_the_cpu_where_the_second_runner_is_not_installed(tiny, card, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "budwood.fallback.model", None)
    with load(tiny.base("olmo2"), device="auto") as model:
        assert model.base.is_fast_path
    [line] = warnings_in(caplog)
    assert "no GPU kernels" in line and "needs the torch extra" in line


def test_a_fault_of_the_model_is_not_blamed_on_the_card(small, card, caplog):
    with pytest.raises(budwood.LoadError, match="is not stored as awq"):
        load(small, device="auto", quantize="awq")
    assert not warnings_in(caplog)


def test_a_missing_extra_is_named(monkeypatch, caplog, card):
    assert devices.find_gpu("cpu") is None and devices.find_gpu("auto")
    monkeypatch.setitem(sys.modules, "budwood.backends.cuda.gpu", None)
    assert devices.find_gpu("auto") is None and "pip install '.[cuda]'" in caplog.text
    with pytest.raises(budwood.LoadError, match="needs the cuda extra"):
        devices.find_gpu("cuda")


def test_a_missing_c_compiler_is_named_before_any_weights_are_read(cuda, card, monkeypatch, caplog, tmp_path):
    """Triton's own driver looks for it. Only the presence of a card is faked."""
    import triton
    from triton.backends.nvidia import driver

    monkeypatch.setattr(cuda.gpu, "INTERPRETED", False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(driver, "library_dirs", list)
    monkeypatch.setattr(type(triton.runtime.driver), "active", property(lambda _: driver.CudaDriver()))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    assert devices.find_gpu("auto") is None and "Failed to find C compiler" in caplog.text
    with pytest.raises(budwood.LoadError, match="cannot start on the GPU: Failed to find C compiler"):
        devices.find_gpu("cuda")


def test_the_self_check_passes_and_can_fail(tiny, cuda, monkeypatch):
    monkeypatch.setattr(cuda.selfcheck, "STEPS", ((22, 9), (1, 0), (0, 1)))
    with load(tiny.base("gemma3_text"), quantize="nf4") as model:
        weights = model.base.runner.decoder.weights
    base = weights.as_patch()
    sample = devices.sample_forward(weights.architecture, base)
    check = partial(cuda.selfcheck.check_against_pytorch, weights.backend, sample, base)
    check()
    attend = cuda.recorder.Recorder.attention
    monkeypatch.setattr(cuda.recorder.Recorder, "attention", lambda ops, x, a: attend(ops, x, replace(a, window=19)))
    with pytest.raises(budwood.LoadError, match="attention disagrees with PyTorch"):
        check()


def test_the_self_check_takes_each_layer_that_launches_something_new(tiny):
    from budwood.checkpoints.quantize import INT8

    with load(tiny.base("smollm3", num_hidden_layers=5, no_rope_layers=[1, 1, 0, 1, 1])) as model:
        weights = model.base.runner.decoder.weights
    layers, base = weights.architecture.layers, weights.as_patch()
    [part] = base[layers[4].dense.down.name]
    part.matrix = replace(part.matrix, format=INT8)
    assert devices.sample_forward(weights.architecture, base).keywords["layers"] == [layers[0], layers[2], layers[4]]


@pytest.mark.parametrize(("error", "words"), [(torch.OutOfMemoryError(), "no memory left"), (CUBLAS, "CUBLAS_STATUS")])
def test_a_failed_step_or_adapter_is_refused_and_the_engine_goes_on(tiny, small, cuda, monkeypatch, error, words):
    adapter = tiny.adapter("plain", small)
    with load(small) as model:
        expected = model.generate([9, 8], max_new_tokens=1).token_ids
        with monkeypatch.context() as patch:
            patch.setattr(cuda.Gpu, "upload", raising(error))
            patch.setattr(cuda.Gpu, "empty", raising(error))
            with pytest.raises(budwood.EngineError, match=words):
                model.generate([9, 8], max_new_tokens=1)
            with pytest.raises(budwood.LoadError, match=words):
                model.add_adapter("more", adapter)
        model.check_health()
        assert model.generate([9, 8], max_new_tokens=1).token_ids == expected
        assert not model.statistics().kv_pages_in_use


def test_a_fault_that_spoils_cuda_stops_the_engine(small, cuda, monkeypatch):
    with load(small) as model:
        monkeypatch.setattr(cuda.Gpu, "wait", raising(FAULT))
        with pytest.raises(budwood.EngineError, match=r"has stopped: .* illegal memory access .* Only a new process"):
            model.generate([9], max_new_tokens=1)
        with pytest.raises(budwood.EngineError, match="has stopped"):
            model.check_health()


def test_closing_in_the_midst_of_a_step_neither_hangs_nor_frees_early(backend, cuda, monkeypatch):
    """As a finaliser may, on the thread that runs the step."""
    floats, random = backend("float32"), np.random.default_rng(0)
    linear, base = linear_of("w", 64, [matrix(floats, normal(random, 16, 64), "float32")[0]])
    program = floats.record(lambda ops: [ops.linear(ops.inputs(64), linear)], base, 4, False)
    allocate(program, 0)
    run = partial(program.run, normal(random, 1, 64), [Chunk(Places([0]), [0])])
    steps_left = []
    monkeypatch.setattr(cuda.Gpu, "wait", lambda _: program.close() or steps_left.extend(program.plan.body_steps))
    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(60)
    assert steps_left and not program.plan.body_steps
    with pytest.raises(budwood.EngineError, match="closed"):
        run()


def test_a_capture_is_alone_and_collects_no_garbage(cuda, card, recorded_graphs, monkeypatch):
    states = []

    @contextmanager
    def graph(*_, **__):
        states.append((cuda.gpu._capturing.locked(), gc.isenabled()))
        yield
        raise FAULT

    monkeypatch.setattr(torch.cuda, "CUDAGraph", object)
    monkeypatch.setattr(torch.cuda, "graph", graph)
    with pytest.raises(RuntimeError, match="illegal"):
        recorded_graphs(cuda.Gpu.find(), launch=lambda: None)
    assert states == [(True, False)]
    assert gc.isenabled() and not cuda.gpu._capturing.locked()


def test_an_adapter_goes_up_in_one_copy_on_a_stream_of_its_own(backend, cuda, card, monkeypatch):
    floats, random = backend("float32"), np.random.default_rng(0)
    linear, base = linear_of("w", 64, [matrix(floats, normal(random, 16, 64), "float32")[0]] * 3)
    program = floats.record(lambda ops: [ops.linear(ops.inputs(64), linear)], base, 4, False)
    events = []

    @contextmanager
    def on_stream(stream):
        events.append(stream)
        yield
        events.append("back")

    monkeypatch.setattr(cuda.gpu, "_side_stream", lambda: "side stream")
    monkeypatch.setattr(torch.cuda, "stream", on_stream)
    monkeypatch.setattr(torch.Tensor, "copy_", lambda *_: events.append("copy"))
    monkeypatch.setattr(cuda.Gpu, "upload", lambda *_: events.append("copy"))
    monkeypatch.setattr(cuda.Gpu, "wait", lambda _: events.append("wait"))
    program.prepare({"w": [PartPatch(normal(random, 4, 64), normal(random, 16, 4)) for _ in range(3)]})
    assert events == ["side stream", "copy", "wait", "back"]
