"""Measures compressed models: beside other engines' int8, on real data, pruned and distilled."""

import argparse
import logging
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import real_data
from models import model_path

import tilewright as tw
from tilewright.bench import peers, timing
from tilewright.compression.settings import SCHEMES

ENCODERS = {
    "bert_base": ("google-bert/bert-base-uncased", 128),
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", 32),
}
DECODER = "openai-community/gpt2"
THREADS, CALIBRATED = 2, 64


def feeds(name: str, count: int, seed: int) -> list[dict]:
    if name in ENCODERS:
        return real_data.texts(*ENCODERS[name], count, seed, by_sentence=name == "minilm")
    return [{"input": x} for x in real_data.crops(count, seed)]


def quantised_by_peers(name: str, data: list[dict], folder: Path) -> dict[str, Path]:
    """By ONNX Runtime's quantisers, and by OpenVINO's own."""
    os.environ.update(ORT_DISABLE_TELEMETRY="1", NNCF_CI="1")
    sys.modules.setdefault("openvino_telemetry", None)
    import nncf
    import onnx
    import openvino
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        get_next = partial(next, iter(data), None)

    logging.disable(logging.WARNING)
    source, files = (
        model_path(name),
        {"static": folder / "static.onnx", "nncf": folder / "nncf.xml"},
    )
    options = {"per_channel": True, "op_types_to_quantize": ["MatMul"] * (name in ENCODERS)}
    unsigned = quantization.QuantType.QUInt8
    quantization.quantize_static(
        source, files["static"], Reader(), activation_type=unsigned, **options
    )
    if name in ENCODERS:
        files["dynamic"], proto = folder / "dynamic.onnx", onnx.load(source)
        del proto.graph.value_info[:]
        quantization.quantize_dynamic(proto, files["dynamic"], **options)
    kind = nncf.ModelType.TRANSFORMER if name in ENCODERS else None
    model = openvino.Core().read_model(source)
    model = nncf.quantize(model, nncf.Dataset(data), model_type=kind, subset_size=len(data))
    openvino.save_model(model, files["nncf"], compress_to_fp16=False)
    return files


def error_of(run, feed: dict, test: list[dict], expected: list[dict]) -> float:
    """`run` reads `feed`."""

    def results(sample: dict) -> dict:
        feed.update(sample)
        return dict(zip(expected[0], run(), strict=True))

    return timing.pooled_error(zip(expected, map(results, test), strict=True))


def speed(args: argparse.Namespace) -> None:
    ratios = []
    for name in args.names or ("resnet18", "resnet50", "mobilenet_v2", "bert_base"):
        data, test = feeds(name, CALIBRATED, 0), feeds(name, 32, 1)
        expected, feed = list(map(tw.compile(model_path(name)).run, test)), dict(test[0])
        ours = tw.compress(
            model_path(name), data, max_error=None, threads=THREADS, target=args.target
        )
        runners = {timing.OURS: lambda ours=ours, feed=feed: list(ours.run(feed).values())}
        with tempfile.TemporaryDirectory() as folder:
            for kind, file in quantised_by_peers(name, data, Path(folder)).items():
                for peer in ["openvino"] if kind == "nncf" else peers.PEERS:
                    runners[f"{peer}, {kind}"] = peers.peer_runner(peer, file, feed, THREADS)
        errors = {key: error_of(run, feed, test, expected) for key, run in runners.items()}
        times = timing.interleaved(runners, args.seconds)
        ratios.append(min(list(times.values())[1:]) / times[timing.OURS])
        print(f"{name}: {ratios[-1]:.2f}x")
        for key, seconds in times.items():
            print(f"    {key:<24}{seconds * 1e3:8.2f} ms   error {errors[key]:.4f}", flush=True)
    print(f"geometric mean {statistics.geometric_mean(ratios):.2f}x")


def accuracy(args: argparse.Namespace) -> None:
    """With every option at its default."""
    for name, count in (("resnet18", 2000), ("minilm", 400)):
        exact, test = tw.compile(model_path(name)), feeds(name, count, 5)
        small = tw.compress(model_path(name), feeds(name, CALIBRATED, 0))
        results = [np.concatenate([model(**x) for x in test]) for model in (exact, small)]
        print(f"{name}\n{small.report}")
        if name == "minilm":
            masks = np.concatenate([x["attention_mask"] for x in test])[..., None]
            pooled = [(x * masks).sum(1) for x in results]
            cosines = np.prod(
                [x / np.linalg.norm(x, axis=1, keepdims=True) for x in pooled], 0
            ).sum(1)
            print(f"cosine: mean {cosines.mean():.4f}, least {cosines.min():.4f}")
        else:
            print(f"top-1 agreement {np.equal(*np.argmax(results, -1)).mean():.2%}")


def decoder(args: argparse.Namespace) -> None:
    """A call on one token reads every weight once, as a step of decoding does."""
    import torch
    import transformers

    class Logits(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.net = transformers.AutoModelForCausalLM.from_pretrained(DECODER)

        def forward(self, input_ids):
            return self.net(input_ids=input_ids, use_cache=False).logits

    data, test = (
        [x["input_ids"] for x in real_data.texts(DECODER, 48, 32, seed)] for seed in (0, 1)
    )
    lengths = [{1: torch.export.Dim("tokens", min=1, max=1024)}]
    program = torch.export.export(Logits().eval(), (torch.tensor(data[0]),), dynamic_shapes=lengths)
    models = {"float32": tw.compile(program, threads=THREADS)}
    for scheme in SCHEMES:
        models[scheme] = tw.compress(
            program, data, quantize=scheme, max_error=None, threads=THREADS
        )
    times = [
        timing.interleaved({k: partial(m, x) for k, m in models.items()}, args.seconds)
        for x in (test[0][:, :1], test[0])
    ]
    tokens = {k: np.concatenate([m(x).argmax(-1) for x in test]) for k, m in models.items()}
    for name, model in models.items():
        line = f"{name:<14}{model.program.weights.nbytes / 1e6:5.0f} MB"
        line += f"{times[0][name] * 1e3:7.2f} ms for 1 token{times[1][name] * 1e3:7.2f} ms for 48"
        print(f"{line}   same next token {(tokens[name] == tokens['float32']).mean():.1%}")


def pruning(args: argparse.Namespace) -> None:
    for name in args.names or ["resnet50"]:
        data = feeds(name, CALIBRATED, 0)
        options = {"quantize": None, "prune": 0.2, "max_error": None, "threads": THREADS}
        small = tw.compress(model_path(name), data, **options)
        models = {"whole": tw.compile(model_path(name), threads=THREADS), "pruned": small}
        times = timing.interleaved(
            {k: partial(x.run, data[0]) for k, x in models.items()}, args.seconds
        )
        print(f"{name}: {times['whole'] / times['pruned']:.2f}x\n{small.report}")


def digits(args: argparse.Namespace) -> None:
    import torch
    from sklearn.datasets import load_digits
    from torch import nn

    torch.manual_seed(0)
    loaded, order = load_digits(), torch.randperm(1797)
    x, y = (
        torch.tensor(loaded.images[:, None] / 16).float()[order],
        torch.tensor(loaded.target)[order],
    )
    convs = nn.Conv2d(1, 64, 3, padding=1), nn.ReLU(), nn.Conv2d(64, 64, 3, 2, 1), nn.ReLU()
    net = nn.Sequential(*convs, nn.Flatten(), nn.Linear(1024, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.Adam(net.parameters(), 2e-3)
    for _ in range(15):
        for batch in torch.randperm(1200).split(32):
            optimizer.zero_grad()
            nn.functional.cross_entropy(net(x[batch]), y[batch]).backward()
            optimizer.step()
    traced = {"example_inputs": (x[:4],), "dynamic_shapes": [{0: torch.export.Dim("batch")}]}
    prune = partial(
        tw.compress, net.eval(), x[:1200], quantize=None, prune=0.85, max_error=None, **traced
    )
    models = tw.compile(net, **traced), prune(), prune(distill=True)
    whole, pruned, distilled = ((m(x[1200:]).argmax(1) == y[1200:].numpy()).mean() for m in models)
    print(f"test accuracy: {whole:.1%}, pruned {pruned:.1%}, distilled {distilled:.1%}")
    print(f"won back: {(distilled - pruned) / (whole - pruned):.0%}")


def cost(args: argparse.Namespace) -> None:
    """Each count of images in a process of its own, with an empty cache of kernels."""
    if not args.names:
        for count in (CALIBRATED, 4 * CALIBRATED):
            with tempfile.TemporaryDirectory() as cache:
                command = [sys.executable, __file__, "cost", str(count)]
                subprocess.run(command, check=True, env={**os.environ, "TILEWRIGHT_CACHE": cache})
        return
    images, count = real_data.crops(CALIBRATED, 0), int(args.names[0])
    start = time.perf_counter()
    tw.compress(model_path("resnet50"), (images[k % CALIBRATED] for k in range(count)))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    print(f"ResNet-50 on {count} images: {time.perf_counter() - start:.1f} s, {peak:.0f} MB")


def main() -> None:
    parts = {part.__name__: part for part in (speed, accuracy, decoder, pruning, digits, cost)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--seconds", type=float, default=3, help="for each engine and model")
    args = parser.parse_args()
    parts[args.part](args)


if __name__ == "__main__":
    main()
