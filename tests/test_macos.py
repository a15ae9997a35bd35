"""Each test gives Linux one of the ways in which macOS differs. None of this shows that a Mac behaves so."""

import errno
import mmap
import os
import resource
import signal
import subprocess
import sys
import tomllib
from contextlib import ExitStack, closing

import llguidance
import pytest
from packaging.requirements import Requirement
from support.commands import command, serving_process, wait_until
from support.real import ROOT

from budwood import cache, machine
from budwood.backends.cpu import isa
from budwood.checkpoints import files
from budwood.text import grammar_trial


@pytest.fixture
def at_every_start(tmp_path, monkeypatch):
    """Takes code, which each new Python process then runs first."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    return (tmp_path / "sitecustomize.py").write_text


def test_a_mac_gets_dot_products_although_llvm_sees_none(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(isa, "HOST_FAMILY", "aarch64")
    monkeypatch.setattr(isa.binding, "get_host_cpu_features", dict)
    assert isa.choose_isa().name == "arm-dot"


@pytest.mark.parametrize(("printed", "cores"), [("6\n", 6), ("", 10)])
def test_efficiency_cores_do_not_count(tmp_path, monkeypatch, printed, cores):
    def sysctl(arguments, **_):
        assert arguments == ["/usr/sbin/sysctl", "-n", "hw.perflevel0.physicalcpu"]
        return subprocess.CompletedProcess(arguments, 0, printed)

    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    monkeypatch.setattr(machine, "CGROUP", tmp_path / "absent")
    monkeypatch.setattr(machine.psutil, "cpu_count", lambda logical: 10)
    monkeypatch.setattr(subprocess, "run", sysctl)
    assert machine.usable_cores() == cores


def test_whole_pages_are_freed_but_never_those_of_a_file(tmp_path, monkeypatch):
    advised = []

    class Memory(mmap.mmap):
        def madvise(self, *arguments):
            advised.append(arguments)
            super().madvise(*arguments)

    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(mmap, "mmap", Memory)
    monkeypatch.setattr(mmap, "PAGESIZE", 16384)
    machine.give_back(machine.reserve_memory(100_000), start=4096, end=60_000)
    assert advised.pop() == (mmap.MADV_FREE, 16384, 32768)
    monkeypatch.setenv("BUDWOOD_CACHE", str(tmp_path))
    assert cache.blob("weights", "key", lambda: b"x" * 50_000) == b"x" * 50_000
    assert {advice for advice, *_ in advised} == {mmap.MADV_DONTNEED}


def test_a_long_read_is_cut_into_pieces(tmp_path, monkeypatch):
    """The limit is scaled down from 2 GiB."""
    scale = 2**24
    preadv = os.preadv

    def limited(descriptor, buffers, start):
        if len(buffers[0]) * scale >= 2**31:
            raise OSError(errno.EINVAL, "Invalid argument")
        return preadv(descriptor, buffers, start)

    monkeypatch.setattr(os, "preadv", limited)
    monkeypatch.setattr(files, "READ_AT_ONCE", files.READ_AT_ONCE // scale)
    (tmp_path / "file").write_bytes(bytes(range(250)))
    assert files.OpenFile(tmp_path / "file").content() == bytes(range(250))


MACOS_LIMITS = """
import resource, signal, sys, types
sys.platform = "darwin"
def setrlimit(kind, limits, real=resource.setrlimit):
    if kind == resource.RLIMIT_DATA:
        raise ValueError("current limit exceeds maximum limit")
    real(kind, limits)
def setitimer(kind, seconds, real=signal.setitimer):
    if kind == signal.ITIMER_PROF:
        signal.raise_signal(signal.SIGPROF)
    real(kind, seconds)
peaks = iter([40_000_000, 50_000_000, 300_000_000])  # at the start, and after each grammar
resource.getrusage = lambda _: types.SimpleNamespace(ru_maxrss=next(peaks))
resource.setrlimit = setrlimit
signal.setitimer = setitimer
"""


def test_grammars_keep_their_limits(at_every_start):
    at_every_start(MACOS_LIMITS)
    easy = llguidance.LLMatcher.grammar_from_regex("a+")
    multiples = [{"multipleOf": 9973}, {"multipleOf": 9967}]
    slow = {"type": "integer", "allOf": multiples, "minimum": -1e17, "maximum": 1e17}
    with closing(grammar_trial.Trial()) as trial:
        assert trial.objection(easy) is None
        assert trial.objection(easy) == "compiling it takes more than 200 MB."
        assert trial.objection(llguidance.grammar_from("json_schema", slow)) == "compiling it takes more than 0.5 s."


def test_a_server_takes_more_connections_than_its_first_limit_on_files(tiny, at_every_start):
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    at_every_start(f"import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (256, {most}))")
    with serving_process(tiny.base()) as server, ExitStack() as held:
        for _ in range(300):
            connection = held.enter_context(closing(server.send("/health")))
            assert connection.getresponse().status == 200


def test_ctrl_c_leaks_no_semaphore(tiny, at_every_start, tmp_path):
    at_every_start("import multiprocessing; multiprocessing.set_start_method('spawn')")
    (tmp_path / "in.csv").write_text("prompt\n" + "a\n" * 10_000)
    out = tmp_path / "out.jsonl"
    arguments = "batch", tiny.base(), tmp_path / "in.csv", out, "--max-new-tokens", 1
    with subprocess.Popen(command(*arguments), stderr=subprocess.PIPE, text=True) as process:
        wait_until(lambda: out.exists() and out.stat().st_size)
        process.send_signal(signal.SIGINT)
        assert process.wait() == -signal.SIGINT and "leaked" not in process.stderr.read()


def test_no_extra_asks_a_mac_for_triton():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    markers = [Requirement(line).marker for lines in extras.values() for line in lines if line.startswith("triton")]
    for system in ("linux", "darwin"):
        assert {marker.evaluate({"sys_platform": system}) for marker in markers} == {system == "linux"}
