"""Times the manual's C program and a remote device, each beside the same model in Python."""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx.parser
from models import HEADLINE, model_path

import tilewright as tw
from tilewright.bench import timing
from tilewright.remote.server import Server

sys.path.append(str(Path(__file__).parent.parent / "tests"))
import c_programs

ROUNDS, RUNS = 10, 40


def python_times(model: tw.Model, feed: dict[str, np.ndarray]) -> list[float]:
    times = []
    for _ in range(RUNS):
        start = time.perf_counter()
        model.run(feed)
        times.append((time.perf_counter() - start) * 1e3)
    time.sleep(0.1)  # Its threads go to sleep.
    return times


def print_library(name: str, folder: Path, with_valgrind: bool) -> None:
    model = tw.compile(model_path(name), target="avx512,avx2")
    feed, start = timing.random_feed(model), time.perf_counter()
    tw.export(model, folder / "net.so")
    seconds, program = time.perf_counter() - start, c_programs.build(folder / "net.so")
    ratios, times = [], []
    for _ in range(ROUNDS):
        done = c_programs.run(program, feed, runs=RUNS)
        assert done.stdout == c_programs.bytes_of(model, feed), "the answers differ"
        times.append(statistics.median(map(float, done.stderr.split()[::2])))
        ratios.append(statistics.median(python_times(model, feed)) / times[-1])
    print(
        f"{name}: exported in {seconds:.1f} s; {statistics.median(times):.2f} ms in C,"
        f" {statistics.median(ratios):.3f}x the speed of Python, and the same bytes"
    )
    if with_valgrind:
        found = c_programs.answer(program, feed, under=c_programs.VALGRIND)
        assert found == c_programs.bytes_of(tw.compile(model_path(name), target="avx2"), feed)
        print(f"{name}: clean under valgrind")


def print_remote(remote: object, name: str, source: object, folder: Path) -> None:
    (model := tw.compile(source)).save(folder / "net.tw")
    start = time.perf_counter()
    remote.upload(folder / "net.tw")
    seconds, far = time.perf_counter() - start, remote.load("net.tw")
    feed = timing.random_feed(model)
    assert c_programs.bytes_of(far, feed) == c_programs.bytes_of(model, feed)
    runners = {"here": lambda: model.run(feed), "far": lambda: far.run(feed)}
    times = timing.interleaved(runners, seconds=2)
    print(
        f"{name}: uploaded in {seconds:.2f} s; a remote call with"
        f" {sum(x.nbytes for x in feed.values()):,} bytes adds"
        f" {(times['far'] - times['here']) * 1e3:.2f} ms to {times['here'] * 1e3:.2f} ms"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["resnet50", "minilm"], help=str([*HEADLINE]))
    parser.add_argument("--valgrind", action="store_true")
    arguments = parser.parse_args()
    text = '<ir_version: 10, opset_import: ["": 20]> f (float[8] x) => (float[8] y) { y = Relu(x) }'
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.models:
            print_library(name, Path(folder), arguments.valgrind)
        with Server(port=0) as server, tw.connect(server.host, server.port) as remote:
            print_remote(remote, "one Relu", onnx.parser.parse_model(text), Path(folder))
            for name in arguments.models:
                print_remote(remote, name, model_path(name), Path(folder))


if __name__ == "__main__":
    main()
