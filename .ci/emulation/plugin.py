"""Fits the project's tests to an emulated Arm processor, which has no PyTorch and is many times slower."""

import ctypes
import os
import pickle
import subprocess
import sys
from functools import cache, partial
from pathlib import Path
from types import ModuleType

import pytest
from hypothesis import settings
from llvmlite import binding

from budwood.backends.cpu import library
from budwood.backends.cpu.isa import HOST_FAMILY, choose_isa

CACHE = os.environ["BUDWOOD_CACHE"]  # read before the tests' conftest.py swaps it for an empty one
APPLE_TRIPLE = "arm64-apple-darwin23.0.0"  # macOS 14
MACH_O_MAGIC = bytes.fromhex("cffaedfe")
# All that the kernels call in a Mac's system library. If one is missing here, their first run crashes.
SYSTEM_FUNCTIONS = ("sched_yield", "usleep", "bzero", "exp", "expf", "log", "log1pf")
SINE_AND_COSINE = """
declare float @sinf(float)
declare float @cosf(float)
define {float, float} @sine_and_cosine(float %x) {
    %sine = call float @sinf(float %x)
    %cosine = call float @cosf(float %x)
    %first = insertvalue {float, float} undef, float %sine, 0
    %both = insertvalue {float, float} %first, float %cosine, 1
    ret {float, float} %both
}
"""  # one more, which Linux lacks in this form
EXAMPLES_DIVISOR = 8  # a property gets so many times fewer examples
LEAST_EXAMPLES = 2  # the first is always the simplest


@cache
def _host():
    command = [os.environ["HOST_PYTHON"], Path(__file__).with_name("host.py")]
    variables = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    variables["PYTHONHASHSEED"] = "0"  # a tiny model's folder is named by a hash
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=variables)


def ask_host(name, *arguments):
    """Calls a function of host.py."""
    pickle.dump((name, arguments), _host().stdin)
    _host().stdin.flush()
    return pickle.load(_host().stdout)


class HostWorkshop:
    """Like `support.tiny.Workshop`. The host keeps its models from run to run."""

    def __init__(self, _folder=None):
        self.base = cache(partial(ask_host, "base"))
        self.adapter = cache(partial(ask_host, "adapter"))


class TinyModels(ModuleType):
    """Takes the place of `support.tiny`."""

    Workshop = HostWorkshop

    @property
    def WITH_EXPERTS(self):
        return ask_host("families_with_experts")


def _compile_for_apple(isa):
    code = ask_host("compile_for", APPLE_TRIPLE, isa)
    assert code.startswith(MACH_O_MAGIC)
    return code


@cache  # keeps the code alive
def _sine_and_cosine():
    machine = library.target_machine(choose_isa())
    return binding.create_mcjit_compiler(binding.parse_assembly(SINE_AND_COSINE), machine)


def _use_apples_format():
    binding.add_symbol("___sincosf_stret", _sine_and_cosine().get_function_address("sine_and_cosine"))
    library.triple_of = lambda _: APPLE_TRIPLE
    library.compile_apart = _compile_for_apple
    for name in SYSTEM_FUNCTIONS:  # on a Mac, LLVM itself drops the underscore that Mach-O puts before each name
        binding.add_symbol(f"_{name}", ctypes.cast(ctypes.CDLL(None)[name], ctypes.c_void_p).value)


def pytest_addoption(parser):
    parser.addoption("--isa", help="the instruction set that budwood must choose by itself")
    parser.addoption("--apple", action="store_true", help="load the kernels from a Mac's object format")


def pytest_configure(config):
    if (HOST_FAMILY, choose_isa().name) != ("aarch64", config.getoption("--isa")):
        raise pytest.UsageError(f"budwood chose {choose_isa().name} on {HOST_FAMILY}.")
    os.environ["BUDWOOD_CACHE"] = CACHE
    sys.modules["support.tiny"] = TinyModels("support.tiny")
    if config.getoption("--apple"):
        _use_apples_format()


@pytest.hookimpl(trylast=True)  # after Hypothesis has marked its tests
def pytest_collection_modifyitems(items):
    for test in {item.function for item in items if item.get_closest_marker("hypothesis")}:
        own = test._hypothesis_internal_use_settings  # a test's own settings outrank any profile
        examples = max(LEAST_EXAMPLES, own.max_examples // EXAMPLES_DIVISOR)
        test._hypothesis_internal_use_settings = settings(own, max_examples=examples)
