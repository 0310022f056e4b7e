"""Gets an exported program from whatever the user has: a module, a script or a file."""

import copy
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from tilewright.errors import Error
from tilewright.graph.dataflow import Graph
from tilewright.importers.onnx.inputs import Pins
from tilewright.importers.pytorch import graphs
from tilewright.importers.pytorch.program import import_program
from tilewright.importers.pytorch.tensors import device_of, to_tensor
from tilewright.runtime.nesting import Nesting


def import_torch(
    source: Any,
    example_inputs: Any = None,
    example_kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    pins: Pins | None = None,
) -> tuple[Graph, Nesting]:
    """`source` is a module, an `ExportedProgram`, or the path of a saved one."""
    if isinstance(source, torch.nn.Module):
        return _import(_export(source, example_inputs, example_kwargs, dynamic_shapes), pins)
    if any(option is not None for option in (example_inputs, example_kwargs, dynamic_shapes)):
        raise Error("an exported program takes no examples or dynamic_shapes: it has its own")
    if not isinstance(source, str | os.PathLike):
        return _import(source, pins)
    try:
        return _import(_load(Path(source)), pins)
    except Error as error:
        raise Error(f"{source}: {error}") from None


@contextmanager
def _explained(problem: str) -> Iterator[None]:
    """Tracing runs the user's code, so it can raise anything."""
    try:
        with warnings.catch_warnings():
            # Torch's exporter warns about its own use of deprecated parts of torch.
            warnings.simplefilter("ignore", FutureWarning)
            yield
    except Exception as error:
        raise Error(f"{problem}: {type(error).__name__}: {error}") from error


def _load(path: Path) -> Any:
    try:
        file = path.open("rb")
    except OSError as error:
        raise Error(f"cannot read the file: {error.strerror}") from None
    with file:
        if file.read(2) != b"PK":
            raise Error("this is not a file written by torch.export.save")
        file.seek(0)
        with _explained("torch.export.load cannot read it"):
            return torch.export.load(file)


def _export(module: Any, args: Any, kwargs: Mapping[str, Any] | None, dynamic_shapes: Any) -> Any:
    if args is None and kwargs is None:
        raise Error("a torch module needs examples to be traced with: example_inputs=(x, ...)")
    args = () if args is None else tuple(args) if isinstance(args, tuple | list) else (args,)
    with _explained("torch.export cannot trace the module"), torch.no_grad():
        args, kwargs = pytree.tree_map(
            partial(_own_tensor, device_of(module)), (args, dict(kwargs or {}))
        )
        if isinstance(module, torch.jit.ScriptModule):
            # torch.export refuses TorchScript, but takes a recording of the operators that it runs.
            with torch.jit.optimized_execution(False):
                script = module
                record = make_fx(
                    lambda *args: script(*args), tracing_mode="fake", _allow_non_fake_inputs=True
                )
                module = record(*args)
        return torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes)


def _own_tensor(device: Any, example: Any) -> Any:
    """Torch would take two examples that are one tensor to be one input for ever."""
    if isinstance(example, np.ndarray):
        return to_tensor(example.copy()).to(device)
    return example.detach().clone() if isinstance(example, torch.Tensor) else example


def _import(program: Any, pins: Pins | None) -> tuple[Graph, Nesting]:
    # Decomposing trips over guards on `**kwargs`, and forgets those of a program from a file.
    unguarded = copy.copy(program)
    unguarded._guards_code = []
    with _explained("torch cannot decompose the program"), torch.no_grad():
        simpler = unguarded.run_decompositions(graphs.decompositions())
    simpler._guards_code = list(dict.fromkeys([*program._guards_code, *simpler._guards_code]))
    return import_program(simpler, pins or {})
