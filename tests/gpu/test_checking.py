"""The interpreter of GPU launches finds planted faults, and passes the kernel without them."""

import numpy as np
import pytest

from tilewright import Error
from tilewright.loop import expr as ex
from tilewright.loop.builder import Builder
from tilewright.loop.expr import Buffer
from tilewright.loop.grid_interpreter import interpret_on_grid
from tilewright.loop.stmt import Function, MatrixStep, Shuffle

DATA = np.arange(2 * 3 * 64, dtype="float32").reshape(2, 3, 64)


def reversing(fault=None):
    """Reverses each row through shared memory, and swaps neighbours by a shuffle."""
    x, y, b = Buffer("x", DATA.shape, "float32"), Buffer("y", DATA.shape, "float32"), Builder()
    with b.tasks([2]) as (block,), b.threads(64) as thread:
        board = b.allocate("board", [64], "float32", "shared")
        other = b.allocate("other", [], "float32", "register")
        with b.loop("row", 3) as row:
            with b.when(ex.below(thread, 64 - (fault == "unset"))):
                at = thread // 2 if fault == "two writers" else thread
                b.store(board, [at], x[block, row, thread + (fault == "past the end")])
            if fault != "no first barrier":
                with b.when(ex.below(thread, 32 if fault == "divergent" else 64)):
                    b.barrier()
            with b.when(ex.below(thread, 48 if fault == "half a warp" else 64)):
                b.add(Shuffle(other, board[63 - thread], 1))
            with b.when(ex.below(block, 1 if fault == "unwritten" else 2)):
                b.store(y, [0 if fault == "two blocks" else block, row, thread], other[()])
            if fault != "no second barrier":
                b.barrier()
    return Function("reverse", (x,), (y,), b.finish())


def test_a_sound_kernel_passes():
    (result,) = interpret_on_grid(reversing(), [DATA])
    np.testing.assert_array_equal(result, DATA[..., ::-1][..., np.arange(64) ^ 1])


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("no first barrier", "race on board"),
        ("no second barrier", "race on board"),
        ("two writers", "race on board"),
        ("two blocks", "race on y"),
        ("past the end", "index 64 is outside axis 2 of x"),
        ("divergent", "barrier is reached by only some threads"),
        ("half a warp", "shuffle is reached by only some threads"),
        ("unset", "read before it is written"),
        ("unwritten", "y is never written"),
    ],
)
def test_a_planted_fault_is_found(fault, message):
    with pytest.raises(Error, match=message):
        interpret_on_grid(reversing(fault), [DATA])


def one_step(operands, threads=32, is_cleared=True):
    """Each thread is given its registers."""
    total = "int32" if "int" in operands else "float32"
    left, right = Buffer("left", [32, 4], "int32"), Buffer("right", [32, 2], "int32")
    out, b = Buffer("out", [32, 4], total), Builder()
    with b.tasks([1]), b.threads(32) as thread:
        sums = b.register("sums", 4, total)
        with b.unrolled("k", 4 if is_cleared else 3) as k:
            b.store(sums, [k], ex.const(1, total))
        with b.when(ex.below(thread, threads)):
            held = (tuple(x[thread, k] for k in range(x.shape[1])) for x in (left, right))
            b.add(MatrixStep(sums, (), *held, operands))
        with b.unrolled("k", 4) as k:
            b.store(out, [thread, k], sums[k])
    return Function("step", (left, right), (out,), b.finish(), is_scheduled=True)


def fragments(operands):
    """Registers and results as the PTX manual lays them out, element by element."""
    dtype = np.dtype(operands.removeprefix("t"))
    terms, rng = 4 // dtype.itemsize, np.random.default_rng(0)
    a = rng.integers(
        0 if operands == "uint8" else -99, 200 if operands == "uint8" else 99, (16, 8 * terms)
    )
    b = rng.integers(-99, 99, (8 * terms, 8))
    left, right, sums = [], [], []
    for lane in range(32):
        group, member = lane >> 2, lane % 4
        for i in range(4 * terms):
            row, far = group + 8 * (i // terms % 2), i >= 2 * terms
            left.append(a[row, member * terms + i % terms + 4 * terms * far])
        right += [
            b[member * terms + i % terms + 4 * terms * (i >= terms), group]
            for i in range(2 * terms)
        ]
        sums += [1 + (a @ b)[group + 8 * (i >= 2), 2 * member + i % 2] for i in range(4)]
    words = np.array(left).astype(dtype), np.array(right).astype(dtype.name.removeprefix("u"))
    return [x.view("int32").reshape(32, -1) for x in words], np.reshape(sums, (32, 4))


OPERANDS = ["tfloat32", "float16", "bfloat16", "uint8", "int8"]


@pytest.mark.parametrize("operands", OPERANDS)
def test_fragments_follow_the_manual(operands):
    inputs, expected = fragments(operands)
    np.testing.assert_array_equal(interpret_on_grid(one_step(operands), inputs)[0], expected)


@pytest.mark.parametrize("operands", OPERANDS)
@pytest.mark.parametrize("gpu", ["cuda"], indirect=True)
def test_fragments_are_those_of_the_hardware(gpu, operands):
    from tilewright import tvm

    inputs, expected = fragments(operands)
    function = one_step(operands)
    result = np.zeros((32, 4), function.outputs[0].dtype)
    tvm.build(function, target=gpu)(*inputs, result)
    np.testing.assert_array_equal(result, expected)


def test_faults_in_fragments_are_found():
    inputs = fragments("float16")[0]
    with pytest.raises(Error, match="matrix step is reached by only some threads"):
        interpret_on_grid(one_step("float16", threads=16), inputs)
    with pytest.raises(Error, match="read before it is written"):
        interpret_on_grid(one_step("float16", is_cleared=False), inputs)
