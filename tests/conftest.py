import os
import sys
import tempfile
from contextlib import suppress

import pytest

from budwood.machine import allow_many_open_files

allow_many_open_files()
collect_ignore = [] if sys.platform == "linux" else ["cuda"]  # Triton exists only for Linux

if "PYTEST_XDIST_WORKER" not in os.environ:  # the workers inherit all this, and so share one cache
    CACHE = tempfile.TemporaryDirectory(prefix="budwood-tests-")
    for name in [name for name in os.environ if name.startswith("BUDWOOD_")]:
        del os.environ[name]
    os.environ.update(BUDWOOD_CACHE=CACHE.name, HF_HUB_DISABLE_PROGRESS_BARS="1", NO_PROXY="127.0.0.1,localhost")
    os.environ["OMP_NUM_THREADS"] = "1"  # each worker has one core, on which PyTorch's threads would only spin

with suppress(ImportError):  # the GPU's tests run without it
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
    settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run tests/cuda on a GPU, not in Triton's interpreter")


def pytest_collection_modifyitems(items):
    """The slowest files go first, so that the workers end together."""
    slow = ("test_real_models.py", "test_replicas.py", "test_limits.py", "test_check.py", "test_in_browser.py")
    items.sort(key=lambda item: item.path.name not in slow)


def pytest_runtest_setup(item):
    marker = item.get_closest_marker("linux_only")
    if marker and sys.platform != "linux":
        pytest.skip(f"only Linux has {marker.args[0]}")


def pytest_configure(config):
    config.addinivalue_line("markers", "linux_only(what): the test needs something that only Linux has")
    if not config.getoption("--gpu"):
        os.environ.update(CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    from support.tiny import Workshop

    return Workshop(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def model(tiny):
    """The tiny Llama at `none`, with the adapters `one` and `two`."""
    import budwood

    with budwood.load(tiny.base(), quantize="none") as loaded:
        loaded.add_adapter("one", tiny.adapter("plain"))
        loaded.add_adapter("two", tiny.adapter("dora"))
        yield loaded


@pytest.fixture(scope="session")
def chatter(tiny):
    """A tiny Llama whose tokenizer has every family's control tokens."""
    from support.chats import chat_base

    import budwood

    with budwood.load(chat_base(tiny), quantize="none", speculate=False, threads=1) as loaded:
        yield loaded


@pytest.fixture(scope="session")
def pirate():
    """The example adapters on the real SmolLM2-135M-Instruct, with default options."""
    from support.real import PIRATE, TRIAGE

    import budwood

    with budwood.load(PIRATE) as loaded:
        loaded.add_adapter("triage", TRIAGE)
        yield loaded


@pytest.fixture(scope="session")
def kinds(tiny):
    """The tiny Llama at `none`, with the adapters `spam`, `reward`, `search` and `writer`."""
    from support.readouts import served_adapters

    import budwood

    with budwood.load(tiny.base(), quantize="none", adapters=served_adapters(tiny)) as loaded:
        yield loaded
