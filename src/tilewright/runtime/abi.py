"""Positions of the 64-bit words that Python and the generated runner share.

Saved models hold code that was built against these, so a change needs a new format version.
"""

from enum import IntEnum


class Frame(IntEnum):
    """The state of one call. Pointers to the inputs and outputs follow, then the sizes."""

    ZERO = 0
    FRAME = 1
    ARENA = 2
    WEIGHTS = 3
    CODE = 4
    STEPS = 5
    POOL = 6
    SCRATCH = 7
    SCRATCH_BYTES = 8
    MOST_OPERANDS = 9
    TIMES = 10
    FAULT_STEP = 11
    FAULT_INDEX = 12
    FAULT_EXTENT = 13
    SCRATCH_HEAP = 14  # and its capacity
    LAST_TIME = 16
    TENSORS = 24


# FAULT_STEP is the number of a step that met a bad index, minus that of a failure, or this.
OUT_OF_MEMORY = -(2**62)
# A page between threads keeps one's prefetcher off the next one's scratch space.
SCRATCH_GAP = 4096


class Control(IntEnum):
    """The entries of steps that are not kernels, with their operands."""

    END = -1
    SET = -2  # address, value
    COPY = -3  # target, source, bytes
    GROW = -4  # address of a block's pointer and capacity, bytes needed, bytes to keep
    GROW_SCRATCH = -5  # bytes for each thread
    JUMP_IF_NEGATIVE = -6  # value, position in the table
    FAIL_IF_NEGATIVE = -7  # value, number of the failure


# The entry of a GPU's kernel is this, less its position among the manifest's kernels.
FIRST_DEVICE_KERNEL = -64


class StepField(IntEnum):
    """One row of the table of steps. Its entry is a kernel's offset, or a `Control`.

    The task count and each operand take three words: two frame positions and a number, which
    are added up. A kernel's first operand is its step's number, counted from 1.
    """

    ENTRY = 0
    GRAIN = 1
    FLUSHES_DENORMALS = 2
    OPERAND_COUNT = 3
    TASKS = 4
    OPERANDS = 7


class PoolState(IntEnum):
    """Words that different threads write are 128 bytes apart."""

    THREADS = 0
    SPIN_NANOSECONDS = 1
    IS_STOPPING = 2
    IS_TAKEN = 16
    JOB = 32
    FRAME = 33
    FIRST_STEP = 34
    FIRST_CHUNK = 35
    JOINED = 48
    FINISHED = 64
    SLEEPERS = 80
    SEMAPHORE = 96
    WORKERS = 112


class WorkerState(IntEnum):
    CURSOR = 0
    POOL = 1
    NUMBER = 2
    WORDS = 16
