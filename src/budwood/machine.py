"""How many cores, how much memory and how many files this process may use, container limits included."""

import math
import mmap
import os
import re
import resource
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from budwood.errors import BudwoodError

CGROUP = Path("/sys/fs/cgroup")
PROCESSORS = Path("/sys/devices/system/cpu")
PREFIX_POWERS = {None: 0, "k": 1, "m": 2, "g": 3, "t": 4}
OPEN_FILES = 10_240  # the most that every macOS grants


def _limits(*names: str) -> list[int]:
    """The numbers in cgroup files; none where a file is absent or sets no limit."""
    try:
        numbers = [int(word) for name in names for word in (CGROUP / name).read_text().split()]
    except (OSError, ValueError):
        return []
    return numbers if all(number > 0 for number in numbers) else []


def _core_of(processor: int) -> str:
    """A name that the hyperthreads of one core share."""
    try:
        return (PROCESSORS / f"cpu{processor}/topology/thread_siblings_list").read_text()
    except OSError:  # some sandboxes hide the topology
        return str(processor)


def _physical_cores() -> int:
    """Hyperthreads share the units that the kernels already fill. Apple's efficiency cores would hold up each step."""
    if hasattr(os, "sched_getaffinity"):
        return len({_core_of(processor) for processor in os.sched_getaffinity(0)})
    if sys.platform == "darwin":
        command = ["/usr/sbin/sysctl", "-n", "hw.perflevel0.physicalcpu"]  # macOS has it from version 12 on
        fastest_cores = subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()
        if fastest_cores.isdigit():
            return int(fastest_cores)
    return psutil.cpu_count(logical=False) or 1


def usable_cores() -> int:
    """Physical cores, within the affinity mask and a container's quota."""
    cores = _physical_cores()
    limit = _limits("cpu.max") or _limits("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    if not limit:
        return cores
    quota, period = limit
    return min(cores, math.ceil(quota / period))


def available_memory() -> int:
    limit = _limits("memory.max") or _limits("memory/memory.limit_in_bytes")
    used = psutil.Process().memory_info().rss
    return min([psutil.virtual_memory().available, *(max(0, size - used) for size in limit)])


def allow_many_open_files() -> None:
    """Each connection counts as a file, and a process on macOS starts with room for only 256."""
    allowed, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    if allowed < OPEN_FILES:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(OPEN_FILES, most), most))


def reserve_memory(size: int, huge_from: int | None = None) -> mmap.mmap:
    """Zeroed, page-aligned memory that the system hands over as it is touched: from `huge_from` on, in huge pages."""
    memory = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if sys.platform == "linux" and huge_from is not None:
        with suppress(AttributeError, OSError):  # not every kernel has them, nor every build of Python
            memory.madvise(mmap.MADV_HUGEPAGE, huge_from)
    return memory


def give_back(memory: mmap.mmap, start: int, end: int) -> None:
    """The system may take back its whole pages between two offsets, in memory from `reserve_memory`.

    Until it is written again, each of them holds either what it held or zeros.
    """
    start += -start % mmap.PAGESIZE
    end -= end % mmap.PAGESIZE
    # After MADV_DONTNEED, macOS would still keep the contents, if need be in swap.
    advice = mmap.MADV_FREE if sys.platform == "darwin" else mmap.MADV_DONTNEED
    if start < end:
        memory.madvise(advice, start, end - start)


def parse_size(size: int | str) -> int:
    """Bytes in a size such as `512MB`, `1.5 GiB` or `4g`."""
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) *(?:([kmgt])(i?))?b?", str(size).strip().lower())
    if not match:
        raise BudwoodError(f"{size!r} is not a size. Write it like 512MB or 4GB.")
    number, prefix, is_binary = match.groups()
    base = 1024 if is_binary else 1000
    return int(float(number) * base ** PREFIX_POWERS[prefix])


def format_size(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.3g} MB"
