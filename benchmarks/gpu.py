"""Times the headline networks on a GPU, beside torch with CUDA graphs and torch.compile.

The weights are random, so nothing is downloaded. Every network is compiled in a process of its
own, all at once, and then they take turns to be timed. Each call waits for its result.
"""

import argparse
import multiprocessing
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from itertools import product
from threading import BrokenBarrierError

from models import UNTRAINED

import tilewright as tw
from tilewright.bench.timing import TOLERANCE, interleaved, relative_error
from tilewright.bench.tolerance import FAST_TOLERANCE
from tilewright.runtime import ndarray
from tilewright.target import PRECISIONS

OURS, PEERS = ("call", "bound"), ("eager", "torch.compile")
LEAST_RATIO, LEAST_MEAN = 1.0, 1.3


def recorded(net, inputs):
    """Eager torch as one CUDA graph."""
    import torch

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            net(*inputs)
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        result = net(*inputs)
    return lambda: graph.replay() or result


def prepare(name, precision, target):
    """Gives each engine's call, and its error against torch on the CPU."""
    import torch

    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    # With "fast", the peers may round their operands too.
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = precision == "fast"
    torch.backends.cudnn.benchmark = True
    net, named = UNTRAINED[name]()
    inputs = tuple(named.values())
    expected = net.eval()(*inputs).numpy()
    model = tw.compile(net, example_inputs=inputs, target=target, precision=precision)
    own = [ndarray.array(x.numpy(), model.device) for x in inputs]
    result = ndarray.empty(expected.shape, device=model.device)
    bound, is_cuda = model.bind([*own, result]), model.device.kind == "cuda"
    if is_cuda:
        net, inputs = net.cuda(), [x.cuda() for x in inputs]
    compiled = torch.compile(net, mode="reduce-overhead" if is_cuda else None)

    def waiting(call):
        return lambda: (call(), torch.cuda.synchronize())[0] if is_cuda else call()

    def run_compiled():
        torch.compiler.cudagraph_mark_step_begin()
        return compiled(*inputs)

    calls = {
        "call": lambda: model(*(inputs if is_cuda else own)),
        "bound": lambda: (bound(), result)[1],
        "eager": waiting(recorded(net, inputs) if is_cuda else lambda: net(*inputs)),
        "torch.compile": waiting(run_compiled),
    }
    errors = {}
    for engine, call in calls.items():
        answer = [call() for _ in range(4)][-1]
        answer = answer.cpu() if isinstance(answer, torch.Tensor) else answer
        errors[engine] = relative_error([answer.numpy()], [expected])
    return model, dict(zip((x.name for x in model.inputs), own, strict=True)), calls, errors


def measure(name, precision, options, ready, turn):
    try:
        model, feed, calls, errors = prepare(name, precision, options.target)
    finally:
        with suppress(BrokenBarrierError):
            ready.wait()
    with turn:
        times = interleaved(calls, options.seconds)
        steps = model.time_steps(feed) if options.kernels else []
    return times, errors, steps


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(UNTRAINED))
    parser.add_argument("--target", default="cuda", help="for any other, torch runs on the CPU")
    parser.add_argument("--precision", choices=PRECISIONS, help="default: both")
    parser.add_argument("--seconds", type=float, default=0.5, help="for each engine and model")
    parser.add_argument("--kernels", action="store_true", help="also list each model's launches")
    options = parser.parse_args()
    jobs = list(product([options.precision] if options.precision else PRECISIONS, options.names))
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(jobs), context) as pool:
        shared = options, manager.Barrier(len(jobs), timeout=300), manager.Lock()
        futures = [pool.submit(measure, name, precision, *shared) for precision, name in jobs]
        print(f"{'':<26}" + "".join(f"{x + ' ms':>18}" for x in OURS + PEERS), " ratios, errors")
        ratios, wrong = {precision: [] for precision, _ in jobs}, []
        for (precision, name), future in zip(jobs, futures, strict=True):
            if problem := future.exception():
                wrong.append(f"{name} ({precision}: {problem!r})")
                continue
            times, errors, steps = future.result()
            own = [min(times[x] for x in PEERS) / times[x] for x in OURS]
            ratios[precision].append(own[0])
            error, theirs = (max(errors[x] for x in side) for side in (OURS, PEERS))
            line = f"{name:<17}{precision:<9}" + "".join(f"{x * 1e3:18.3f}" for x in times.values())
            print(
                line, *(f"{x:6.2f}x" for x in own), f"{error:7.0e} (torch {theirs:.0e})", flush=True
            )
            for step, seconds in steps:
                print(f"    {seconds * 1e6:8.1f} us  {step.kernel}")
            # Some networks magnify any rounding, which then shows in torch's own answers.
            allowed = max(FAST_TOLERANCE, 2 * theirs) if precision == "fast" else TOLERANCE
            wrong += [f"{name} ({precision})"] * (not error <= allowed)
    for precision, found in ratios.items():
        mean, least = statistics.geometric_mean(found or [1e-9]), min(found, default=0)
        goals = f"goals {LEAST_MEAN}x and {LEAST_RATIO}x on an H100"
        print(f"{precision}, by call: geometric mean {mean:.2f}x, least {least:.2f}x ({goals})")
    if wrong:
        sys.exit(f"wrong or failed: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
