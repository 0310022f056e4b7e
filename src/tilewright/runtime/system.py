"""Every call to the operating system. This one serves Linux; another system needs only its own."""

import ctypes
import fcntl
import functools
import itertools
import math
import mmap
import operator
import os
import platform
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from tilewright.errors import Error

MOST_THREADS = 1024
HUGE_PAGE = 2 << 20

# What generated code calls, by role.
NATIVE_CALLS = {
    "sleep": "sem_wait",
    "wake": "sem_post",
    "yield": "sched_yield",
    "clock": "clock_gettime",
    "allocate": "aligned_alloc",
    "free": "free",
    "copy": "memmove",
}
MONOTONIC_CLOCK = 1


def machine() -> str:
    return platform.machine() if sys.platform == "linux" else f"{platform.machine()} {sys.platform}"


@functools.cache
def cpu_features() -> frozenset[str]:
    """NumPy asks the processor itself, so its answer also holds under an emulator."""
    from numpy._core._multiarray_umath import __cpu_features__

    found = {name for name, is_present in __cpu_features__.items() if is_present}
    # NumPy does not know this one.
    if "AVX2" in found and "avx_vnni" in _cpu_description().get("flags", "").split():
        found.add("AVXVNNI")
    return frozenset(found)


def _cpu_description() -> dict[str, str]:
    with suppress(OSError), open("/proc/cpuinfo") as file:
        lines = [line.partition(":") for line in itertools.takewhile(str.strip, file)]
        return {name.strip(): value.strip() for name, _, value in lines}
    return {}


@functools.cache
def cpu_family() -> tuple[str, int]:
    """The maker of an x86 processor, and its number for the design."""
    with suppress(KeyError, ValueError):
        fields = _cpu_description()
        return fields["vendor_id"], int(fields["cpu family"])
    return "", 0


@functools.cache
def l2_cache_bytes() -> int | None:
    for cache in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        with suppress(OSError, ValueError):
            if (cache / "level").read_text().strip() == "2":
                # A larger one is shared among cores.
                return min(
                    int((cache / "size").read_text().strip().removesuffix("K")) << 10, 2 << 20
                )
    return None


def machine_name() -> str:
    """The same for every process and container that shares these processors."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return platform.node()


@contextmanager
def machine_to_itself() -> Iterator[None]:
    """A user's processes that ask for it take turns. One that dies gives it up."""
    import tempfile

    path = Path(tempfile.gettempdir(), f"tilewright-{os.getuid()}.lock")
    with open(os.open(path, os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600)) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def thread_count(requested: int | None) -> int:
    """By default, one for each core that this process may use, within its cgroup's quota."""
    if requested is None:
        return max(1, int(min(_usable_cores(), cpu_quota(), MOST_THREADS)))
    with suppress(TypeError):
        if 1 <= operator.index(requested) <= MOST_THREADS:
            return operator.index(requested)
    raise Error(f"threads must be a whole number from 1 to {MOST_THREADS}, not {requested!r}")


def _usable_cores() -> int:
    """Hardware threads of one core share its multipliers, so they count once."""
    cores = set()
    for cpu in os.sched_getaffinity(0):
        try:
            cores.add(
                Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings").read_text()
            )
        except OSError:
            cores.add(str(cpu))
    return len(cores)


def pin_threads(first: int) -> None:
    """Gives each thread of this process its own core in turn. The caller gets core `first`."""
    cores = sorted(os.sched_getaffinity(0))
    threads = sorted(map(int, os.listdir("/proc/self/task")), key=lambda tid: tid != os.getpid())
    for number, thread in enumerate(threads, first):
        os.sched_setaffinity(thread, [cores[number % len(cores)]])


def cpu_quota(root: Path = Path("/")) -> float:
    """How many processors' worth of time the tightest enclosing cgroup allows."""
    quota = math.inf
    for folder in _cgroup_folders(root):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):
                allowed, period = " ".join((folder / name).read_text() for name in names).split()
                if int(allowed) > 0:
                    quota = min(quota, int(allowed) / int(period))
    return quota


def _cgroup_folders(root: Path) -> Iterator[Path]:
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                path = Path(group.lstrip("/"))
                for ancestor in (path, *path.parents):
                    yield root / "sys/fs/cgroup" / controllers / ancestor


def allocate(nbytes: int) -> NDArray[np.uint8]:
    """Zeroed, page-aligned memory that a forked child gets its own copy of."""
    slack = HUGE_PAGE if nbytes >= HUGE_PAGE // 2 else 0
    try:
        region = mmap.mmap(-1, max(nbytes, 1) + 2 * slack, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError):
        raise Error(f"cannot allocate {nbytes / 1e6:,.0f} MB of memory") from None
    array = np.frombuffer(region, np.uint8)
    if slack:
        _prefer_huge_pages(region)
    start = -array.ctypes.data % slack if slack else 0
    return array[start : start + nbytes]


def map_file(file: BinaryIO, offset: int, nbytes: int) -> NDArray[np.uint8]:
    region = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    _prefer_huge_pages(region)
    return np.frombuffer(region, np.uint8, nbytes, offset)


def _prefer_huge_pages(region: mmap.mmap) -> None:
    with suppress(OSError):
        region.madvise(mmap.MADV_HUGEPAGE)


@functools.cache
def _library() -> Any:
    """The maths library, through which the C library's functions are found as well."""
    return ctypes.CDLL("libm.so.6", use_errno=True)


def load_code(code: bytes, imports: dict[str, int]) -> NDArray[np.uint8]:
    """Executable memory that holds `code`, and is never writable at the same time."""
    memory = allocate(len(code))
    memory[:] = np.frombuffer(code, np.uint8)
    for name, slot in imports.items():
        function = ctypes.cast(getattr(_library(), name), ctypes.c_void_p)
        memory[slot : slot + 8] = np.frombuffer(bytes(function), np.uint8)
    start, size = ctypes.c_void_p(memory.ctypes.data), ctypes.c_size_t(len(code))
    if _library().mprotect(start, size, mmap.PROT_READ | mmap.PROT_EXEC):
        raise Error(f"the system forbids running generated code: {os.strerror(ctypes.get_errno())}")
    return memory


def free(address: int) -> None:
    """Returns a block that generated code allocated."""
    _library().free(ctypes.c_void_p(address))


def start_thread(entry: int, argument: int) -> int | None:
    """A native thread's handle, or None if the system has no more threads to give."""
    handle = ctypes.c_void_p()
    pointers = map(ctypes.c_void_p, (entry, argument))
    return (
        None if _library().pthread_create(ctypes.byref(handle), None, *pointers) else handle.value
    )


def join_thread(handle: int) -> None:
    _library().pthread_join(ctypes.c_void_p(handle), None)


def init_semaphore(address: int) -> None:
    _library().sem_init(ctypes.c_void_p(address), 0, 0)


def post_semaphore(address: int) -> None:
    _library().sem_post(ctypes.c_void_p(address))


def after_fork(in_child: Callable[[], None]) -> None:
    os.register_at_fork(after_in_child=in_child)
