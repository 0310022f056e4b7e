"""Counts the calls a second when there are more threads or processes than cores."""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

from models import model_path

import tilewright as tw
from tilewright.bench.peers import peer_runner
from tilewright.bench.timing import TOLERANCE, random_feed, relative_error

CORES, ROUNDS, SECONDS = len(os.sched_getaffinity(0)), 3, 1.0
# Processes, the callers in each, and the threads that each model is given.
CROWDS = [(1, 1, CORES), (1, 1, 4 * CORES), (1, 4 * CORES, CORES), (2 * CORES, 1, CORES)]
CROWDS.append((2 * CORES, 1, 4 * CORES))


def calls_per_second(run):
    count, start = 0, time.perf_counter()
    while (taken := time.perf_counter() - start) < SECONDS:
        run()
        count += 1
    return count / taken


def rates(source, saved, callers, threads, together):
    """Ours and then ONNX Runtime's, in turns that every process starts at once."""
    model = tw.load(saved, threads)
    peer = peer_runner("onnxruntime", source, feed := random_feed(model), threads)
    assert relative_error(list(model.run(feed).values()), peer()) < TOLERANCE
    found = []
    with ThreadPoolExecutor(callers) as pool:
        for run in [lambda: model.run(feed), peer] * ROUNDS:
            time.sleep(0.3)  # The last engine's threads go to sleep.
            together.wait()
            found.append(sum(pool.map(calls_per_second, [run] * callers)))
    return statistics.median(found[::2]), statistics.median(found[1::2])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["resnet18", "minilm"])
    context = multiprocessing.get_context("spawn")
    print(f"{CORES} cores\nmodel        processes callers threads      ours  ONNX Runtime   ratio")
    with tempfile.TemporaryDirectory() as folder, context.Manager() as manager:
        for name in parser.parse_args().names:
            tw.compile(source := model_path(name)).save(saved := Path(folder) / f"{name}.tw")
            for processes, callers, threads in CROWDS:
                job = rates, source, saved, callers, threads, manager.Barrier(processes)
                with ProcessPoolExecutor(processes, context) as pool:
                    found = [x.result() for x in [pool.submit(*job) for _ in range(processes)]]
                ours, theirs = map(sum, zip(*found, strict=True))
                line = f"{name:<13}{processes:9}{callers:8}{threads:8}{ours:10.0f}{theirs:14.0f}"
                print(f"{line}{ours / theirs:7.2f}x", flush=True)


if __name__ == "__main__":
    main()
