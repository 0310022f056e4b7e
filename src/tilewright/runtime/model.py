"""The compiled model that users call."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.errors import Error
from tilewright.runtime import saved, system
from tilewright.runtime.context import Array, Context
from tilewright.runtime.dtypes import numpy_dtype
from tilewright.runtime.pool import shared_pool
from tilewright.runtime.program import Program, StepInfo, TensorSpec


class Model:
    """Native code and its weights. Any number of threads may call it at once."""

    def __init__(self, program: Program, threads: int | None = None) -> None:
        self.program = program
        self.inputs: tuple[TensorSpec, ...] = tuple(program.manifest.inputs)
        self.outputs: tuple[TensorSpec, ...] = tuple(program.manifest.outputs)
        self.threads = system.thread_count(threads)
        self._dtypes = [numpy_dtype(spec.dtype) for spec in self.inputs]
        self._input_names = [spec.name for spec in self.inputs]
        self._output_names = [spec.name for spec in self.outputs]
        self._idle: list[Context] = []
        # A model compiled for another processor can still be saved.
        self.runs_here = _why_not_here(program) is None
        if self.runs_here:
            self._code = system.load_code(program.kernels.code, program.kernels.imports)
            self._pool = shared_pool(program, self.threads)

    def __call__(self, *inputs: Any, **named: Any) -> Any:
        """Takes inputs in order or by name. Gives one array, or a tuple if there are several.

        A model from PyTorch takes and gives what its module did, with arrays for tensors.
        """
        if nesting := self.program.manifest.nesting:
            return nesting.unflatten(self.run(nesting.flatten(inputs, named)))
        if named or len(inputs) != len(self._dtypes):
            given = dict(zip(self._input_names, inputs, strict=False))
            if len(inputs) > len(given):
                raise Error(
                    f"the model takes the inputs {self._input_names}, but got {len(inputs)}"
                )
            if twice := given.keys() & named.keys():
                raise Error(f"input {min(twice)!r} is given both by position and by name")
            inputs = tuple(self._in_order(given | named))
        results = self._execute(inputs, None)
        return results[0] if len(results) == 1 else tuple(results)

    def run(
        self, feed: Mapping[str, Any], out: Mapping[str, Any] | None = None
    ) -> dict[str, Array]:
        """Gives the outputs by name. Those named in `out` are written into the arrays there."""
        return dict(zip(self._output_names, self._execute(self._in_order(feed), out), strict=False))

    def bind(self, tensors: Sequence[Array]) -> Callable[[], None]:
        """A call on fixed arrays, for one thread: inputs and then outputs, dense and apart."""
        return functools.partial(self.context_for(tensors).run, list(tensors))

    def context_for(self, tensors: Sequence[Array]) -> Context:
        """One of the caller's own, which is ready to run on arrays as `bind` takes them."""
        context, count = self._take_context(), len(self.inputs)
        context.bind(tensors[:count])
        expected = [*zip([x.shape for x in tensors], self._dtypes, strict=False), *context.outputs]
        if [(x.shape, x.dtype) for x in tensors] != expected or not all(map(_is_dense, tensors)):
            raise Error(f"these arrays do not fit {self}")
        return context

    def time_steps(self, feed: Mapping[str, Any]) -> list[tuple[StepInfo, float]]:
        """Runs once, and gives each step of the compiled program with the seconds that it took."""
        arrays, context = self._arrays(self._in_order(feed)), self._take_context()
        try:
            context.bind(arrays)
            seconds = context.run_timed(arrays + _allocate(context))
        finally:
            self._idle.append(context)
        return list(zip(self.program.manifest.steps, seconds.tolist(), strict=True))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file, which replaces any old one only when it is whole."""
        saved.write(self.program, Path(path))

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, side)) for side in (self.inputs, self.outputs))
        return f"<tilewright.Model ({inputs}) -> ({outputs})>"

    def __reduce__(self) -> Any:
        raise Error("a model cannot be pickled or copied; share it, or use save() and load()")

    def _in_order(self, feed: Mapping[str, Any]) -> list[Any]:
        names = self._input_names
        try:
            if len(feed) == len(names):
                return [feed[name] for name in names]
        except (KeyError, IndexError, TypeError):
            pass
        if not isinstance(feed, Mapping):
            raise Error(f"run() takes a dict with the inputs {names}, not a {type(feed).__name__}")
        problems = [f"{name!r} is not an input" for name in feed if name not in names]
        problems += [f"{name!r} is missing" for name in names if name not in feed]
        raise Error(f"{', '.join(problems)}; the model's inputs are {names}")

    def _arrays(self, inputs: Sequence[Any]) -> list[Array]:
        arrays = list(inputs)
        for position, dtype in enumerate(self._dtypes):
            array = arrays[position]
            if type(array) is not np.ndarray or array.dtype is not dtype or not _is_dense(array):
                arrays[position] = _dense_input(array, self.inputs[position])
        return arrays

    def _take_context(self) -> Context:
        try:
            return self._idle.pop()
        except IndexError:
            if reason := _why_not_here(self.program):
                raise Error(reason) from None
        return Context(self.program, self._code, self._pool)

    def _execute(self, inputs: Sequence[Any], out: Mapping[str, Any] | None) -> list[Array]:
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
        self, context: Context, arrays: list[Array], out: Mapping[str, Any]
    ) -> list[Array]:
        if not isinstance(out, Mapping) or out.keys() - set(self._output_names):
            raise Error(
                f"`out` must be a dict whose keys are among the outputs {self._output_names}"
            )
        if late := [
            x for k, x in enumerate(self._output_names) if k in context.late_outputs and x in out
        ]:
            raise Error(
                f"the size of the output {late[0]!r} comes from data, so `out` cannot hold it"
            )
        results: list[Array] = []
        tensors = list(arrays)
        for name, (shape, dtype) in zip(self._output_names, context.outputs, strict=True):
            result = (
                as_array(out[name], f"out[{name!r}]") if name in out else np.empty(shape, dtype)
            )
            if (result.shape, result.dtype) != (shape, dtype) or not result.flags.writeable:
                raise Error(
                    f"out[{name!r}] must be a writable {dtype} array of shape {list(shape)}"
                )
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


def load(path: str | os.PathLike[str], threads: int | None = None) -> Model:
    """Opens a saved model. It holds machine code, so trust it only as you would a library."""
    program = saved.read(Path(path))
    if reason := _why_not_here(program):
        raise Error(f"{path}: {reason}")
    return Model(program, threads)


def _why_not_here(program: Program) -> str | None:
    manifest = program.manifest
    if manifest.machine != system.machine():
        return (
            f"the model was compiled for {manifest.machine} Linux, and this is {system.machine()}"
        )
    if lacking := [name for name in manifest.features if name not in system.cpu_features()]:
        return f"the model needs {', '.join(lacking)}, which this CPU lacks; compile it again here"
    return None


def _allocate(context: Context) -> list[Array]:
    try:
        return [np.empty(shape, dtype) for shape, dtype in context.outputs]
    except (MemoryError, ValueError) as error:
        raise Error(f"cannot allocate the outputs: {error}") from None


def _is_dense(array: Array) -> bool:
    flags = array.flags
    return flags.c_contiguous and flags.aligned


def as_array(value: Any, what: str) -> Array:
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value)
    if not hasattr(value, "__dlpack__"):
        raise Error(f"{what} is a {type(value).__name__}; pass a NumPy array or a DLPack tensor")
    try:
        return np.from_dlpack(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise Error(f"{what} cannot be read as an array on the CPU: {error}") from None


def _dense_input(value: Any, spec: TensorSpec) -> Array:
    array = as_array(value, f"input {spec.name!r}")
    if array.dtype.name != spec.dtype:
        raise Error(f"input {spec.name!r} is {array.dtype.name}; the model takes {spec}")
    return np.require(array, spec.dtype, ["C", "A"])
