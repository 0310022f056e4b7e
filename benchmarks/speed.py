"""Times models beside ONNX Runtime and OpenVINO, and shows where the time goes."""

import argparse
import statistics
import sys
from collections import defaultdict

import numpy as np
from models import HEADLINE, draw, model_path

import tilewright as tw
from tilewright.bench import timing
from tilewright.bench.peak import multiply_adds_per_second
from tilewright.bench.peers import PEERS
from tilewright.bench.tolerance import FAST_TOLERANCE, allowed_error
from tilewright.target import PRECISIONS, parse_target


def fresh_feed(model: tw.Model) -> dict[str, np.ndarray]:
    seed = np.random.SeedSequence().entropy
    feed = timing.random_feed(model, seed)
    if "input_ids" in feed:
        feed["input_ids"] = np.random.default_rng(seed).integers(0, 30000, feed["input_ids"].shape)
    return feed


def print_kernels(model: tw.Model, feed: dict[str, np.ndarray], peak: float) -> None:
    runs = [model.time_steps(feed) for _ in range(60)][10:]
    rows = defaultdict(lambda: [0, 0.0, 0])
    for number, (step, _) in enumerate(runs[0]):
        row = rows[step.kernel, step.multiply_adds]
        row[0] += 1
        row[1] += statistics.median(run[number][1] for run in runs)
        row[2] += step.multiply_adds
    print(f"    {'calls':>5} {'us':>9} {'of peak':>8}  kernel")
    for (kernel, _), (calls, seconds, work) in rows.items():
        share = f"{work / seconds / peak:.0%}" if work else ""
        print(f"    {calls:5} {seconds * 1e6:9.1f} {share:>8}  {kernel}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"default: {' '.join(HEADLINE)}")
    parser.add_argument("--wide", type=int, metavar="SEED", help="draw models of other families")
    parser.add_argument("--kernels", action="store_true", help="also list each model's kernels")
    parser.add_argument("--against", default=",".join(PEERS))
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=3, help="for each engine and model")
    args = parser.parse_args()
    peers = args.against.replace(",", " ").split()
    recipes = HEADLINE if args.wide is None else draw(args.wide)
    paths = {name: model_path(name, recipes) for name in args.names or recipes}
    target = parse_target(args.target, args.threads)
    peak = multiply_adds_per_second(target)
    print(f"{target.isa.name}, {args.threads} thread(s), FMA peak {2 * peak / 1e9:.0f} GFLOP/s")
    engines = "".join(f"{name + ' ms':>16}" for name in ("float32", "fast", *peers))
    print(f"{'model':<34}{engines}" + "".join(f"{x:>9}{'error':>7}" for x in PRECISIONS))
    ratios, wrong = defaultdict(list), []
    for name, path in paths.items():
        model, fast = (
            tw.compile(path, target=args.target, threads=args.threads, precision=precision)
            for precision in PRECISIONS
        )
        feed = fresh_feed(model)
        results = timing.compare(model, path, peers, feed, args.seconds, variants={"fast": fast})
        line = f"{name:<34}" + "".join(f"{x.seconds * 1e3:16.3f}" for x in results.values())
        fastest = min(results[peer].seconds for peer in peers)
        errors = max(results[peer].difference for peer in peers), results["fast"].difference
        for precision, own, error in zip(PRECISIONS, results.values(), errors, strict=False):
            ratios[precision].append(fastest / own.seconds)
            line += f"{ratios[precision][-1]:8.2f}x{error:7.0e}"
            allowed = allowed_error(precision, error, path, feed)
            wrong += [f"{name} ({precision})"] * (error > allowed)
            line += f"  (float16 operands: {allowed:.0e})" * (allowed > FAST_TOLERANCE)
        print(line, flush=True)
        for each in (model, fast) if args.kernels else ():
            print_kernels(each, feed, peak)
    for precision, found in ratios.items():
        print(f"{precision}: geometric mean {statistics.geometric_mean(found):.2f}x")
    if wrong:
        sys.exit(f"the answers of {', '.join(wrong)} are wrong")


if __name__ == "__main__":
    main()
