"""Tunes models, or kernels that have no template, and reports what that gains."""

import argparse
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from models import HEADLINE, draw, model_path

import tilewright as tw
from tilewright import tvm
from tilewright.bench import peers, timing
from tilewright.database import Database
from tilewright.target import parse_target
from tilewright.tuning.search import SEARCHES, Effort, search_alone
from tilewright.tuning.tasks import Task
from tilewright.tvm import te

PLOT = Path(__file__).parent.parent / "docs" / "search.svg"


def tune_models(paths: dict[str, Path], budget: float) -> None:
    print("| model | seconds | trials | tuned kernels | gain |\n" + "| --- " * 5 + "|")
    for name, path in paths.items():
        report = tw.tune(path, budget=budget, threads=2).report
        gain = report.measured_gain if report.tuned_kernels else 1
        figures = f"{report.seconds:.0f} | {report.trials} | {report.tuned_kernels} | {gain:.2f}x"
        print(f"| {name} | {figures} |", flush=True)


def product(folder: Path):
    n = 1024
    a, b = te.placeholder((n, n), name="A"), te.placeholder((n, n), name="B")
    k = te.reduce_axis((0, n), name="k")
    c = te.compute((n, n), lambda i, j: te.sum(a[i, k] * b[k, j], axis=k), name="C")
    x, y, out = (tvm.nd.array(np.random.rand(n, n).astype("float32")).array for _ in range(3))
    return te.create_prim_func([a, b, c]), [x, y], lambda: [np.matmul(x, y, out=out)]


def convolution(folder: Path):
    import onnx.parser

    size, channels = 28, 128
    data = te.placeholder((1, channels, size, size), name="data")
    weights = te.placeholder((channels, channels, 3, 3), name="weights")

    def padded_at(n, c, y, x):
        is_inside = te.all(y >= 1, y <= size, x >= 1, x <= size)
        return te.if_then_else(is_inside, data[n, c, y - 1, x - 1], 0.0)

    padded = te.compute((1, channels, size + 2, size + 2), padded_at, name="padded")
    c, r, s = (te.reduce_axis((0, n), name=x) for x, n in zip("crs", (channels, 3, 3), strict=True))
    result = te.compute(
        data.shape,
        lambda n, k, y, x: te.sum(padded[n, c, y + r, x + s] * weights[k, c, r, s], axis=[c, r, s]),
        name="conv",
    )
    x, w = (np.random.rand(*tensor.shape).astype("float32") for tensor in (data, weights))
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 20]> f (float{list(x.shape)} x)'
        f" => (float{list(x.shape)} y) {{ y = Conv<pads = [1, 1, 1, 1]>(x, w) }}"
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(w, "w"))
    onnx.save(model, folder / "conv.onnx")
    peer = peers.peer_runner("onnxruntime", folder / "conv.onnx", {"x": x}, 2)
    return te.create_prim_func([data, weights, result]), [x, w], peer


def improvements(function, search: str, budget: float, seed: int) -> dict[str, float]:
    """Each trace that was the best so far, and the second at which it was found."""
    task, start, found = Task(function, parse_target("cpu", 2)), time.monotonic(), {}

    def note(searcher) -> None:
        if best := searcher.histories[task].best:
            found.setdefault(best.trace, time.monotonic() - start)

    with Database(None) as database:
        search_alone(task, 2, database, Effort(search, start + budget, seed=seed), note)
    return found


def runner(function, trace: str, inputs, expected):
    schedule = tvm.tir.Schedule(function)
    schedule.replay(tvm.tir.Trace.from_json(trace))
    arrays = [*map(tvm.nd.array, inputs), tvm.nd.empty(expected.shape)]
    run = partial(tvm.build(schedule.mod), *arrays)
    run()
    assert timing.relative_error([arrays[-1].numpy()], [expected]) < timing.TOLERANCE
    return run


def tune_kernel(define, budget: float, seeds: int, axes) -> None:
    """All finds are timed again at the end, together and beside the peer."""
    with tempfile.TemporaryDirectory() as folder:
        function, inputs, peer = define(Path(folder))
    found = {
        search: [improvements(function, search, budget, seed) for seed in range(seeds)]
        for search in SEARCHES
    }
    traces = {trace for runs in found.values() for run in runs for trace in run}
    runners = {trace: runner(function, trace, inputs, peer()[0]) for trace in traces}
    times = timing.interleaved({**runners, "peer": peer}, 0.25)
    seconds = np.geomspace(0.5, budget, 200)
    for search, runs in found.items():
        curves = []
        for run in runs:
            shares = np.array([0, *(times["peer"] / times[trace] for trace in run)])
            curves.append(shares[np.searchsorted(list(run.values()), seconds)])
        axes.semilogx(seconds, np.mean(curves, axis=0), label=search)
        ends = ", ".join(f"{curve[-1]:.0%}" for curve in curves)
        print(f"{define.__name__}, {search}: {ends} of the peer's speed")
    axes.set(title=define.__name__, xlabel="seconds", ylim=(0, 1.1))
    axes.xaxis.set_major_formatter("{x:g}")


def tune_kernels(budget: float, seeds: int) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    figure, panels = plt.subplots(1, 2, figsize=(8.4, 3), layout="constrained")
    for define, axes in zip((product, convolution), panels, strict=True):
        tune_kernel(define, budget, seeds, axes)
    panels[0].set_ylabel("share of the peer's speed")
    panels[0].legend(frameon=False)
    figure.savefig(PLOT, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"default: {' '.join(HEADLINE)}")
    parser.add_argument("--wide", type=int, metavar="SEED", help="draw models of other families")
    parser.add_argument("--kernels", action="store_true", help=f"and draw {PLOT.name}")
    parser.add_argument("--budget", type=float, default=60)
    parser.add_argument("--seeds", type=int, default=1, help="runs of each search on a kernel")
    args = parser.parse_args()
    recipes = HEADLINE if args.wide is None else draw(args.wide)
    if args.kernels:
        tune_kernels(args.budget, args.seeds)
    else:
        tune_models(
            {name: model_path(name, recipes) for name in args.names or recipes}, args.budget
        )


if __name__ == "__main__":
    main()
