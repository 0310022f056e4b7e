"""Runs a program of CPU kernels, with as little Python in a call as there can be."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tilewright.errors import Error
from tilewright.runtime import system
from tilewright.runtime.context import Array, Context
from tilewright.runtime.dtypes import numpy_dtype
from tilewright.runtime.host_context import HostContext
from tilewright.runtime.ndarray import as_array
from tilewright.runtime.pool import shared_pool
from tilewright.runtime.program import Program, TensorSpec
from tilewright.runtime.runners import Runner, Tensor, wrong_output


class HostRunner(Runner):
    def __init__(self, program: Program, threads: int) -> None:
        super().__init__(program)
        self._dtypes = [numpy_dtype(spec.dtype) for spec in self.manifest.inputs]
        self._idle: list[HostContext] = []
        self._code = system.load_code(program.kernels.code, program.kernels.imports)
        self._pool = shared_pool(program, threads)

    def compute(self, inputs: Sequence[Tensor], out: Mapping[int, Tensor]) -> list[Tensor]:
        return list(self.execute(inputs, None))

    def bind(self, tensors: Sequence[Any]) -> Callable[[], object]:
        return functools.partial(self.context_for(tensors).run, list(tensors))

    def context_for(self, tensors: Sequence[Array]) -> HostContext:
        """One of the caller's own, which is ready to run on arrays as `bind` takes them."""
        context, count = self._take_context(), len(self.manifest.inputs)
        context.bind(tensors[:count])
        expected = [*zip([x.shape for x in tensors], self._dtypes, strict=False), *context.outputs]
        if [(x.shape, x.dtype) for x in tensors] != expected or not all(map(_is_dense, tensors)):
            raise Error("these arrays do not fit the model")
        return context

    def time_steps(self, inputs: Sequence[Any]) -> Array:
        arrays, context = self._arrays(inputs), self._take_context()
        try:
            context.bind(arrays)
            return context.run_timed(arrays + _allocate(context))
        finally:
            self._idle.append(context)

    def _arrays(self, inputs: Sequence[Any]) -> list[Array]:
        arrays = list(inputs)
        for position, dtype in enumerate(self._dtypes):
            array = arrays[position]
            if type(array) is not np.ndarray or array.dtype is not dtype or not _is_dense(array):
                arrays[position] = _dense_input(array, self.manifest.inputs[position])
        return arrays

    def _take_context(self) -> HostContext:
        try:
            return self._idle.pop()
        except IndexError:
            return HostContext(self.program, self._code, self._pool)

    def execute(self, inputs: Sequence[Any], out: Mapping[str, Any] | None) -> list[Array]:
        arrays, context = self._arrays(inputs), self._take_context()
        try:
            context.bind(arrays)
            if out is not None:
                return self._run_into(context, arrays, out)
            results = _allocate(context)
            context.run(arrays + results)
            for position in context.late_outputs:
                results[position] = context.late_output(position)
            return results
        finally:
            self._idle.append(context)

    def _run_into(
        self, context: HostContext, arrays: list[Array], out: Mapping[str, Any]
    ) -> list[Array]:
        self.require_outputs(out)
        results: list[Array] = []
        tensors = list(arrays)
        for (name, _, _), (shape, dtype) in zip(
            self.manifest.outputs, context.outputs, strict=True
        ):
            result = (
                as_array(out[name], f"out[{name!r}]") if name in out else np.empty(shape, dtype)
            )
            if (result.shape, result.dtype) != (shape, dtype) or not result.flags.writeable:
                raise wrong_output(name, dtype, shape)
            if any(np.shares_memory(result, other) for other in results):
                raise Error(f"out[{name!r}] overlaps another output")
            # Kernels write an output while they still read the inputs, so the two must be apart.
            is_direct = _is_dense(result) and not any(
                np.may_share_memory(result, x) for x in arrays
            )
            results.append(result)
            tensors.append(result if is_direct else np.empty(shape, dtype))
        context.run(tensors)
        for result, written in zip(results, tensors[len(arrays) :], strict=True):
            if written is not result:
                result[...] = written
        for position in context.late_outputs:
            results[position] = context.late_output(position)
        return results


def _allocate(context: Context) -> list[Array]:
    try:
        return [np.empty(shape, dtype) for shape, dtype in context.outputs]
    except (MemoryError, ValueError) as error:
        raise Error(f"cannot allocate the outputs: {error}") from None


def _is_dense(array: Array) -> bool:
    flags = array.flags
    return flags.c_contiguous and flags.aligned


def _dense_input(value: Any, spec: TensorSpec) -> Array:
    array = as_array(value, f"input {spec.name!r}")
    if array.dtype.name != spec.dtype:
        raise Error(f"input {spec.name!r} is {array.dtype.name}; the model takes {spec}")
    return np.require(array, spec.dtype, ["C", "A"])
