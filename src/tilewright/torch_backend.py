"""The backend of `torch.compile(module, backend="tilewright")`, for inference.

Torch's AOT layer makes each graph functional. It writes mutations back into the caller's tensors
and restores views, so what is compiled here is a pure function.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch._dynamo.backends.common import aot_autograd

from tilewright.errors import Error
from tilewright.importers.pytorch import graphs
from tilewright.importers.pytorch.dynamo import import_traced
from tilewright.importers.pytorch.tensors import to_array, to_tensor
from tilewright.pipeline import build_source
from tilewright.runtime.model import Model
from tilewright.runtime.ndarray import NDArray
from tilewright.target import parse_target

_OPTIONS = {"target": "cpu", "threads": None, "precision": "float32", "freeze": False}
# Weights that have changed this often are passed as inputs from then on.
_MOST_FREEZES = 3
_PROBES = 16
_ADVICE = "Tilewright compiles only inference, so call the module under torch.no_grad()"


def backend(
    module: Any, example_inputs: Sequence[Any], options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    places = {x.device.type for x in example_inputs if isinstance(x, torch.Tensor)}
    if elsewhere := places - {"cpu", "cuda"}:
        raise Error(f"a tensor is on {min(elsewhere)}; move the module and its inputs to the CPU")
    settings = _OPTIONS | {"target": "cuda" if "cuda" in places else "cpu"} | dict(options or {})
    if unknown := settings.keys() - _OPTIONS.keys():
        raise Error(f"unknown option {min(unknown)!r}; the options are {list(_OPTIONS)}")
    weights = {
        position
        for position, x in enumerate(example_inputs)
        if isinstance(x, torch.nn.Parameter) or getattr(x, "_dynamo_static_input_type", None)
    }

    def compile_functional(functional: Any, inputs: Sequence[Any]) -> Callable[..., Any]:
        graphs.refuse_unsupported(functional)
        # Torch may merge inputs that share memory, and then the positions mean nothing.
        freezes = settings["freeze"] and len(inputs) == len(example_inputs)
        return _Compiled(functional, weights if freezes else set(), settings)

    table = graphs.decompositions().materialize()
    with torch.no_grad():
        run = aot_autograd(fw_compiler=compile_functional, decompositions=table)(
            module, example_inputs
        )

    def call(*args: Any) -> Any:
        if not torch.is_grad_enabled():
            return run(*args)
        with torch.no_grad():
            results = run(*args)
        sources = [x for x in args if getattr(x, "requires_grad", False)]
        if not sources:
            return results
        return [
            _NoGradient.apply([y], *sources) if needs else y
            for y, needs in zip(results, differentiable, strict=True)
        ]

    stand_ins = [getattr(x, "meta", {}).get("example_value") for x in graphs.outputs_of(module)]
    differentiable = [getattr(x, "requires_grad", False) for x in stand_ins]
    for node in module.graph.find_nodes(op="placeholder"):
        if _loses_gradient(node.meta.get("example_value")):
            raise Error(f"{node.name} is changed in place, which would lose a gradient; {_ADVICE}")
    return call


def _loses_gradient(traced: Any) -> bool:
    is_changed = isinstance(traced, torch.Tensor) and not traced.is_inference() and traced._version
    return bool(is_changed and torch.is_grad_enabled() and traced.grad_fn is not None)


class _NoGradient(torch.autograd.Function):  # type: ignore[misc]
    """Keeps a result attached to its sources, so that asking for gradients fails loudly."""

    @staticmethod
    def forward(context: Any, result: list[Any], *sources: Any) -> Any:
        return result[0].detach()

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        raise Error("there are no gradients: Tilewright compiles only inference; train without it")


class _Frozen:
    """A weight that was compiled in, and the means to notice that it has changed."""

    def __init__(self, tensor: Any) -> None:
        self.tensor, self._stamp = tensor, (tensor._version, tensor.data_ptr())
        # Writes through `.data` leave the version alone, so some elements are watched as well.
        self._elements = to_array(tensor).flat
        self._step = max(tensor.numel() // _PROBES, 1) | 1
        self._seen = self._elements[:: self._step].tobytes()

    def matches(self, tensor: Any) -> bool:
        return (
            not tensor.is_inference()
            and (tensor._version, tensor.data_ptr()) == self._stamp
            and self._elements[:: self._step].tobytes() == self._seen
        )


class _Compiled:
    """Compiles on the first call, when the weights have their values."""

    _boxed_call = True

    def __init__(self, module: Any, weights: set[int], settings: Mapping[str, Any]) -> None:
        self._module, self._weights, self._settings = module, weights, settings
        self._stand_ins = list(map(graphs.traced, graphs.outputs_of(module)))
        self._orders = list(map(_order_of_axes, self._stand_ins))
        self._frozen: dict[int, _Frozen] = {}
        self._models: dict[tuple[tuple[int, int], ...], Model] = {}
        self._freezes = 0

    def __call__(self, args: list[Any]) -> list[Any]:
        if all(x is None for x in self._stand_ins):
            return list(self._stand_ins)
        model = self._model_for(args)
        results = model.run({x.name: _as_input(args[int(x.name)], model) for x in model.inputs})
        return [
            _as_result(results.get(str(k)), like, self._orders[k])
            for k, like in enumerate(self._stand_ins)
        ]

    def _model_for(self, args: Sequence[Any]) -> Model:
        changed = {k for k, weight in self._frozen.items() if not weight.matches(args[k])}
        if changed or not self._freezes:
            self._freezes += 1
            self._weights -= changed if self._freezes > _MOST_FREEZES else set()
            self._frozen = {
                k: _Frozen(args[k]) for k in self._weights if not args[k].is_inference()
            }
            self._models = {}
        # A size cannot be negative, so each negative number gets a model of its own.
        numbers = tuple([(k, x) for k, x in enumerate(args) if type(x) is int and x < 0])
        if numbers not in self._models:
            fixed = dict(numbers) | {k: weight.tensor for k, weight in self._frozen.items()}
            threads = self._settings["threads"]
            graph = import_traced(self._module, fixed)
            target = parse_target(self._settings["target"], threads, self._settings["precision"])
            self._models[numbers] = Model(build_source(graph, target), threads)
        return self._models[numbers]


def _as_input(value: Any, model: Model) -> Any:
    if isinstance(value, torch.Tensor):
        is_shared = value.is_cuda and model.device.kind == "cuda"
        return value.detach().resolve_neg().contiguous() if is_shared else to_array(value)
    return np.array(value) if isinstance(value, bool | float) else np.empty((value, 0), np.uint8)


def _order_of_axes(like: Any) -> list[int] | None:
    """As they lay in memory when it was traced, unless that is the usual order."""
    traced = like.stride() if isinstance(like, torch.Tensor) else ()
    strides = [x.node.hint if isinstance(x, torch.SymInt) else x for x in traced]
    if None in strides or 0 in strides or strides == sorted(strides, reverse=True):
        return None
    return sorted(range(len(strides)), key=lambda axis: -strides[axis])


def _as_result(array: Any, like: Any, order: list[int] | None) -> Any:
    """Torch rebuilds views from strides, so a result takes the order of axes that was traced."""
    if array is None or not isinstance(like, torch.Tensor):
        return None if array is None else np.asarray(array).item()
    is_distant = isinstance(array, NDArray)
    result = (torch.from_dlpack if is_distant else to_tensor)(array)
    if is_distant or not like.is_cpu:
        result = result.to(like.device)
    if order is None:
        return result
    options = {"dtype": result.dtype, "device": result.device}
    return torch.empty_permuted(result.shape, order, **options).copy_(result)
