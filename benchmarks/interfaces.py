"""Times a tiny, a large and a tenfold model through every interface, beside ONNX Runtime."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import torch
from deployment import c_programs
from models import MINILM, encoder_recipe, export, torchvision_recipe

import tilewright as tw
from tilewright import tvm
from tilewright.bench.peers import peer_runner
from tilewright.bench.timing import TOLERANCE, interleaved, relative_error
from tilewright.remote.server import Server
from tilewright.tvm import relay

THREADS = 2
PEER_SCRIPT = """
import sys, numpy, onnxruntime
results = onnxruntime.InferenceSession(sys.argv[1]).run(None, dict(numpy.load(sys.argv[2])))
numpy.save(sys.argv[3], results[0])
"""


def tiny():
    layers = torch.nn.Linear(16, 32), torch.nn.ReLU(), torch.nn.Linear(32, 4)
    return torch.nn.Sequential(*layers), {"input": torch.randn(1, 16)}


RECIPES = {
    "tiny": tiny,
    "minilm": encoder_recipe(MINILM, 32),
    "minilm_x10": encoder_recipe(MINILM, 320),
    "resnet50": torchvision_recipe("resnet50"),
    "resnet50_x10": torchvision_recipe("resnet50", batch=10),
}


def graph_module(path, feed):
    mod, params = relay.frontend.from_onnx(onnx.load(path))
    library = relay.build(mod, f"llvm -num-cores={THREADS}", params=params)
    module = tvm.contrib.graph_executor.GraphModule(library["default"](tvm.cpu()))
    return lambda: (module.run(**feed), module.get_output(0).numpy())[1]


def torch_backend(net, inputs, freeze):
    compiled = torch.compile(net, backend="tilewright", options={"freeze": freeze}, dynamic=False)
    return lambda: compiled(*inputs.values())


def whole_process(*arguments):
    return lambda: subprocess.run([sys.executable, *arguments], check=True, capture_output=True)


def measure(name, folder, remote, seconds):
    """Seconds for a call through each interface, and for each whole process."""
    net, inputs = export(RECIPES[name], path := folder / f"{name}.onnx")
    feed, start = {key: x.numpy() for key, x in inputs.items()}, time.perf_counter()
    (model := tw.compile(path, threads=THREADS)).save(saved := folder / "net.tw")
    times = {"compile": time.perf_counter() - start}
    remote.upload(saved)
    far, peer = remote.load("net.tw"), peer_runner("onnxruntime", path, feed, THREADS)
    torch.compiler.reset()
    calls = {
        "ONNX Runtime": lambda: peer()[0],
        "Python": lambda: model(*feed.values()),
        "GraphModule": graph_module(path, feed),
        "torch eager": lambda: net(*inputs.values()),
        "torch.compile": torch_backend(net, inputs, False),
        "frozen": torch_backend(net, inputs, True),
        "remote": lambda: far(*feed.values()),
    }
    expected = peer()
    for interface, call in calls.items():
        assert relative_error([np.asarray(call())], expected) < TOLERANCE, interface
    tw.export(model, folder / "net.so")
    program, in_c = c_programs.build(folder / "net.so"), []
    assert c_programs.answer(program, feed) == c_programs.bytes_of(model, feed)

    def run_in_c():
        """It times itself. Its first runs bring the weights in."""
        in_c.extend(map(float, c_programs.run(program, feed, runs=6).stderr.split()[4::2]))

    times |= interleaved(calls | {"C": run_in_c}, seconds) | {"C": statistics.median(in_c) / 1e3}
    np.savez(data := folder / "x.npz", **feed)
    result = folder / "y.npy"
    processes = {
        "tilewright run": whole_process("-m", "tilewright", "run", saved, "-i", data, "-o", result),
        "ONNX Runtime script": whole_process("-c", PEER_SCRIPT, path, data, result),
    }
    return times | interleaved(processes, 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(RECIPES))
    parser.add_argument("--seconds", type=float, default=1, help="for each interface and model")
    options = parser.parse_args()
    torch.set_num_threads(THREADS)
    torch.set_grad_enabled(False)
    with tempfile.TemporaryDirectory() as folder, Server(port=0) as server:
        with tw.connect(server.host, server.port) as remote:
            found = [measure(x, Path(folder), remote, options.seconds) for x in options.names]
    print(f"{'ms':<20}" + "".join(f"{name:>14}" for name in options.names))
    for interface in found[0]:
        print(f"{interface:<20}" + "".join(f"{times[interface] * 1e3:14.4g}" for times in found))


if __name__ == "__main__":
    main()
