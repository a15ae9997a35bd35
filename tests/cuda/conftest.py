"""In Triton's interpreter, a recording stands in for each CUDA graph."""

from dataclasses import replace
from functools import partial

import pytest
from torch.overrides import TorchFunctionMode

LAUNCHES = {"mm", "copy_"}
VIEWS_AND_SIZES = {"__get__", "__getitem__", "__len__", "stride", "view"}


class Recording(TorchFunctionMode):
    """Like a graph, it runs nothing at first, and then repeats each launch with the same grid and arguments."""

    def __init__(self):
        super().__init__()
        self.launches = []

    def __torch_function__(self, function, types, arguments=(), options=None):
        call = partial(function, *arguments, **options or {})
        if function.__name__ in LAUNCHES:
            return self.launches.append(call)
        assert function.__name__ in VIEWS_AND_SIZES, f"a capture may not call {function.__name__}"
        return call()

    def __call__(self):
        for launch in self.launches:
            launch()


def record(gpu, launch):
    from triton.runtime.interpreter import InterpretedFunction

    run = InterpretedFunction.run
    with pytest.MonkeyPatch.context() as patch, Recording() as recording:
        patch.setattr(InterpretedFunction, "run", lambda *a, **k: recording.launches.append(partial(run, *a, **k)))
        launch()
    return recording


@pytest.fixture(scope="module", autouse=True)
def quicker_interpreter():
    """It spends half of its time on two things that change no result."""
    import triton.language as tl
    from triton.runtime import interpreter

    builder = interpreter.interpreter_builder
    take_over_language = interpreter._patch_lang

    def take_over_once(function):  # in a launch, and not again at each call within it
        if tl.core.is_builtin(tl.load) or not function.__module__.startswith("budwood"):
            return take_over_language(function)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(interpreter, "_patch_lang", take_over_once)
        # It tests every sum for overflow, but looks at the answer only when debugging.
        patch.setattr(builder, "options", replace(builder.options, sanitize_overflow=builder.options.debug))
        yield


@pytest.fixture(scope="module", autouse=True)
def recorded_graphs(request):
    """Gives the real `Gpu.capture`."""
    from budwood.backends.cuda.gpu import Gpu

    capture = Gpu.capture
    with pytest.MonkeyPatch.context() as patch:
        if not request.config.getoption("--gpu"):
            patch.setattr(Gpu, "capture", record)
        yield capture


@pytest.fixture
def backend():
    from budwood.backends.cuda.backend import CudaBackend
    from budwood.backends.cuda.gpu import Gpu

    return lambda dtype, **changes: CudaBackend(replace(Gpu.find(), **changes), dtype)


@pytest.fixture
def launched(monkeypatch, request):
    """The name and grid of each kernel that runs from now on."""
    from triton.runtime.interpreter import GridExecutor

    if request.config.getoption("--gpu"):
        pytest.skip("a real graph does not show its launches")
    seen = []
    execute = GridExecutor.__call__

    def note(executor, *arguments, **options):
        seen.append((executor.fn.__name__, executor.grid))
        execute(executor, *arguments, **options)

    monkeypatch.setattr(GridExecutor, "__call__", note)
    return seen
