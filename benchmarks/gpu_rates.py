"""Times many tilings of real layers on the GPU that is here, and fits the model's rates to them.

Each run adds to the file of samples, and prints rates for `kernels/gpu/cycles.py`.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import random
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
from models import UNTRAINED, torchvision_recipe
from scipy.optimize import least_squares

from tilewright import pipeline
from tilewright.bench.racing import Race
from tilewright.bench.timing import relative_error
from tilewright.bench.tracks import track_for
from tilewright.graph.passes.optimize import optimize
from tilewright.kernels.gpu.cycles import RATES, Problem, Rates, Shapes, cycles
from tilewright.kernels.gpu.product import Tiling
from tilewright.kernels.gpu.tiling import ranked
from tilewright.loop import transport
from tilewright.target import PRECISIONS, parse_target
from tilewright.tuning.gpu_layers import GpuProductSpace
from tilewright.tuning.measuring import Harness
from tilewright.tuning.tasks import Task, extract_tasks

NETWORKS = UNTRAINED | {
    "vit": torchvision_recipe("vit_b_32", batch=4),
    "resnet34": torchvision_recipe("resnet34", 160, 16),
}
CYCLES_PER_SECOND = 1.75e9


def layers_of(name, target):
    """Each distinct kernel that is one tiled product."""
    net, inputs = NETWORKS[name]()
    graph = pipeline.read(net.eval(), (tuple(inputs.values()), None, None), None)[0]
    tasks = extract_tasks(optimize(graph), parse_target(target))[0]
    tiled = (x for x in tasks if list(map(type, x.spaces)) == [GpuProductSpace])
    return {x.spaces[0].problem: transport.dumps(x.function) for x in tiled}


def share_turns(lock):
    global turn
    turn = lock


def measure(function, target, precision, count, seed, deadline):
    """The likeliest tilings, and others from further down the list. Every answer is checked."""
    if time.time() > deadline:
        return []
    task = Task(transport.loads(function), target := parse_target(target, 1, precision))
    (layer,), problem, harness = task.default.layers, task.spaces[0].problem, Harness(task)
    first, rng = Tiling(**layer.parameters), random.Random(f"{task.key}{seed}")
    found = ranked(problem, target.gpu, first.format, first.tensor_cores)
    found = [replace(x, pack=first.pack) for x in itertools.islice(found, 600)]
    places = {0, *(int(len(found) ** rng.uniform(0.15, 1)) for _ in range(count))}
    chosen = [found[place] for place in sorted(places)]
    layers = ([replace(layer, parameters=asdict(x))] for x in chosen)
    programs = [harness.program(replace(task.default, layers=x))[0] for x in layers]
    samples, track = [], track_for(target, 1, 0)
    with turn:
        race = Race(track, programs[0], {})
        for tiling, program in zip(chosen, programs, strict=True):
            built = race.ready(program)
            error = relative_error(race.answer(built), race.expected)
            assert error <= track.tolerance, f"{task.name} with {tiling} is off by {error}"
            seconds = min(built.seconds() for _ in range(2))
            samples.append([asdict(problem), asdict(tiling), target.gpu.processors, seconds])
        del race, built
    return samples


def sweep(options):
    context, deadline = multiprocessing.get_context("spawn"), time.time() + options.seconds
    sharing = {"initializer": share_turns, "initargs": (context.Lock(),)}
    with ProcessPoolExecutor(len(os.sched_getaffinity(0)), context, **sharing) as pool:
        found = pool.map(layers_of, options.names, itertools.repeat(options.target))
        layers = {problem: x for each in found for problem, x in each.items()}
        jobs = list(itertools.product(layers.values(), [options.target], PRECISIONS))
        random.shuffle(jobs)
        rest = options.tilings, random.random(), deadline
        with options.samples.open("a") as file:
            for future in [pool.submit(measure, *job, *rest) for job in jobs]:
                if problem := future.exception():
                    print(f"FAILED: {problem!r}")
                else:
                    file.writelines(json.dumps(sample) + "\n" for sample in future.result())


def read_groups(path):
    """For each product and format: its problem, tilings, processors and measured cycles."""
    groups = {}
    for problem, tiling, processors, seconds in map(json.loads, path.read_text().splitlines()):
        key = Problem(**problem), tiling["format"], processors
        groups.setdefault(key, {})[Tiling(**tiling)] = seconds * CYCLES_PER_SECOND
    return [(p, Shapes.of(list(x)), n, np.array([*x.values()])) for (p, _, n), x in groups.items()]


def regret(groups, rates):
    """How much slower the model's choice is than the best that was measured."""
    return statistics.geometric_mean(
        times[cycles(*group, rates).argmin()] / times.min() for *group, times in groups
    )


def fit(groups):
    """What counts is the order within a product, above all among its fastest tilings."""

    def errors(logs):
        rates, found = Rates(*np.exp(logs)), [0.05 * (logs - np.log(RATES))]
        for *group, times in groups:
            off, weights = np.log(cycles(*group, rates) / times), (times.min() / times) ** 2
            found.append(weights * (off - 0.7 * np.average(off, weights=weights)))
        return np.concatenate(found)

    start = np.log(RATES)
    least = Rates(*start - 3)._replace(lone_warp=-0.01, overlap=-0.01)
    most = Rates(*start + 3)._replace(overlap=3)
    best = least_squares(
        errors, start, bounds=(least, most), loss="soft_l1", f_scale=0.05, max_nfev=30
    )
    return Rates(*(float(f"{x:.3g}") for x in np.exp(best.x)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("samples", type=Path)
    parser.add_argument("names", nargs="*", default=list(NETWORKS))
    parser.add_argument("--target", default="cuda")
    parser.add_argument("--tilings", type=int, default=20, help="for each layer; 0 only fits")
    parser.add_argument("--seconds", type=float, default=300, help="after which no layer starts")
    options = parser.parse_args()
    if options.tilings:
        sweep(options)
    groups = read_groups(options.samples)
    print(f"{sum(len(x[-1]) for x in groups)} tilings of {len(groups)} products")
    print(f"today's choices take {regret(groups, RATES):.3f} of the best time")
    print(f"fitted to half, {regret(groups[1::2], fit(groups[::2])):.3f} on the other half")
    print(f"fitted to all, {regret(groups, rates := fit(groups)):.3f}, with\n{rates}")


if __name__ == "__main__":
    main()
