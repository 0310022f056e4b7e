"""Schedules that users write, with loops bound to blocks and threads."""

import numpy as np
import pytest
from support import Net, assert_close, each_gpu, run_function

from tilewright import Error, tvm
from tilewright.loop.grid_interpreter import interpret_on_grid
from tilewright.loop.launch import launches
from tilewright.tvm import te, tir

SIZES = 40, 48, 24


def product():
    rows, columns, depth = SIZES
    a, b = te.placeholder((rows, depth), name="A"), te.placeholder((depth, columns), name="B")
    k = te.reduce_axis((0, depth), name="k")
    c = te.compute((rows, columns), lambda i, j: te.sum(a[i, k] * b[k, j], axis=k), name="C")
    return tir.Schedule(te.create_prim_func([a, b, c]))


def tiled(scope="shared", fetchers=(4, 8), binds_first=True):
    """Register tiles, and operands that the threads of a block fetch together."""
    sch = product()
    local = sch.cache_write("C", 0, "local")
    i, j, k = sch.get_loops("C")
    (by, ty, yi), (bx, tx, xi) = sch.split(i, [None, 4, 4]), sch.split(j, [None, 8, 2])
    ko, ki = sch.split(k, [None, 8])
    sch.reorder(by, bx, ty, tx, ko, ki, yi, xi)
    sch.reverse_compute_at(local, tx)
    axes = {by: "blockIdx.y", bx: "blockIdx.x", ty: "threadIdx.y", tx: "threadIdx.x"}
    for loop, axis in axes.items() if binds_first else ():
        sch.bind(loop, axis)
    for operand in (0, 1):
        cache = sch.cache_read("C", operand, scope)
        sch.compute_at(cache, ko)
        _, *threads, lanes = sch.split(sch.fuse(*sch.get_loops(cache)[-2:]), [None, *fetchers, 2])
        for loop, axis in zip(threads, "yx", strict=True):
            sch.bind(loop, f"threadIdx.{axis}")
        sch.vectorize(lanes)
    for loop, axis in () if binds_first else axes.items():
        sch.bind(loop, axis)
    sch.decompose_reduction("C", ko)
    return sch


def staged():
    """A cache between two loops of threads, of different lengths."""
    sch = product()
    i, j, _ = sch.get_loops("C")
    cache = sch.cache_read("C", 0, "shared")
    sch.compute_at(cache, i)
    sch.bind(i, "blockIdx.x")
    sch.bind(j, "threadIdx.x")
    sch.bind(sch.get_loops(cache)[-1], "threadIdx.x")
    return sch


def for_a_cpu():
    sch = product()
    i, j, k = sch.get_loops("C")
    sch.reorder(k, j)
    sch.parallel(i)
    sch.vectorize(sch.split(j, [None, 7])[1])
    return sch


SCHEDULES = {
    "tiled": (tiled, 2),
    "other fetchers": (lambda: tiled(fetchers=(3, 16)), 2),
    "private caches": (lambda: tiled("local"), 0),
    "bound late": (lambda: tiled(binds_first=False), 0),
    "staged": (staged, 1),
    "for a cpu": (for_a_cpu, 0),
}
ARRAYS = Net().random(SIZES[0], SIZES[2]), Net(1).random(SIZES[2], SIZES[1])
EXPECTED = [ARRAYS[0] @ ARRAYS[1]]


@pytest.mark.parametrize("name", SCHEDULES)
def test_it_is_sound_on_a_grid_and_on_a_cpu(name):
    make, shared = SCHEDULES[name]
    function = make().function
    assert_close(interpret_on_grid(function, ARRAYS), EXPECTED)
    assert_close(interpret_on_grid(function, ARRAYS, most_shared_bytes=0), EXPECTED)
    assert_close(run_function(function, ARRAYS), EXPECTED)
    assert sum(len(launch.shared) for launch in launches(function, 1 << 15)) == shared


@each_gpu
@pytest.mark.parametrize("name", SCHEDULES)
def test_it_runs(gpu, name):
    module, dev = tvm.build(SCHEDULES[name][0]().mod, target=gpu), tvm.device(gpu)
    arrays = [tvm.nd.array(x, dev) for x in (*ARRAYS, np.zeros_like(EXPECTED[0]))]
    module(*arrays)
    assert_close([arrays[2].numpy()], EXPECTED)
    assert module.time_evaluator("main", dev, number=2)(*arrays).mean > 0


def test_too_many_threads_are_refused():
    sch = product()
    sch.bind(sch.fuse(*sch.get_loops("C")[:2]), "threadIdx.x")
    with pytest.raises(Error, match="needs 1920 threads in a block, and the target has 256"):
        tvm.build(sch.mod, target="opencl")
