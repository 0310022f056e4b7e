"""The compiled model that users call."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tilewright.errors import Error
from tilewright.runtime import saved, system
from tilewright.runtime.host import HostRunner
from tilewright.runtime.program import Program, StepInfo, TensorSpec
from tilewright.runtime.runners import Runner

if TYPE_CHECKING:
    from tilewright.inspecting.profile import Profile


class Model:
    """Native code and its weights. Any number of threads may call it at once."""

    def __init__(self, program: Program, threads: int | None = None) -> None:
        program = _best_variant(program)
        self.program, self.device = program, program.device
        self.inputs: tuple[TensorSpec, ...] = tuple(program.manifest.inputs)
        self.outputs: tuple[TensorSpec, ...] = tuple(program.manifest.outputs)
        self.threads = system.thread_count(threads)
        self._input_names = [spec.name for spec in self.inputs]
        self._output_names = [spec.name for spec in self.outputs]
        # A model compiled for another machine can still be saved.
        reason = _why_not_here(program)
        self.runner = _Absent(program, reason) if reason else _runner_for(program, self.threads)
        self._execute = self.runner.execute

    @property
    def runs_here(self) -> bool:
        return not isinstance(self.runner, _Absent) and _why_not_ready(self.program) is None

    def __call__(self, *inputs: Any, **named: Any) -> Any:
        """Takes inputs in order or by name. Gives one array, or a tuple if there are several.

        A model from PyTorch takes and gives what its module did, with arrays for tensors.
        """
        if nesting := self.program.manifest.nesting:
            return nesting.unflatten(self.run(nesting.flatten(inputs, named)))
        if named or len(inputs) != len(self._input_names):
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

    def run(self, feed: Mapping[str, Any], out: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Gives the outputs by name. Those named in `out` are written into the arrays there."""
        return dict(zip(self._output_names, self._execute(self._in_order(feed), out), strict=False))

    def bind(self, tensors: Sequence[Any]) -> Callable[[], object]:
        """A call on fixed arrays, for one thread: inputs and then outputs, dense and apart."""
        return self.runner.bind(tensors)

    def time_steps(self, feed: Mapping[str, Any]) -> list[tuple[StepInfo, float]]:
        """Runs once, and gives each step of the compiled program with the seconds that it took."""
        seconds = self.runner.time_steps(self._in_order(feed))
        return list(zip(self.program.manifest.steps, seconds.tolist(), strict=True))

    def profile(self, feed: Mapping[str, Any] | None = None, seconds: float = 1) -> "Profile":
        """Times each kernel, on random inputs unless some are given. Print it, or `save` a page."""
        # Measuring the peak takes the compiler, which nothing else here needs.
        from tilewright.inspecting.profile import profile

        return profile(self, feed, seconds)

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


class _Absent(Runner):
    def __init__(self, program: Program, reason: str) -> None:
        super().__init__(program)
        self._reason = reason

    def tensors(self, inputs: Sequence[Any]) -> Any:
        raise Error(self._reason)

    bind = time_steps = tensors  # type: ignore[assignment]


def _runner_for(program: Program, threads: int) -> Runner:
    """Each kind is imported when it is needed, which keeps loading a CPU model quick."""
    if program.is_native:
        return HostRunner(program, threads)
    if program.parts:
        from tilewright.runtime.parts import PartsRunner

        return PartsRunner(program, [_runner_for(part, threads) for part in program.parts])
    if program.manifest.engine:
        from tilewright.runtime.engines import engine_named

        return engine_named(program.manifest.engine["name"])(program, threads)
    from tilewright.runtime.gpu.runner import DeviceRunner

    return DeviceRunner(program)


def load(path: str | os.PathLike[str], threads: int | None = None) -> Model:
    """Opens a saved model. It holds machine code, so trust it only as you would a library."""
    program, threads = saved.read(Path(path)), system.thread_count(threads)
    try:
        program = _best_variant(program)
        if reason := _why_not_here(program) or _why_not_ready(program):
            raise Error(f"{path}: {reason}")
        return Model(program, threads)
    except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
        raise Error(f"{path}: its description does not fit its code ({error})") from error


def _best_variant(program: Program) -> Program:
    """If none can run, the last is the one that lacks least."""
    variants = program.every_variant if program.variants else [program]
    return next((each for each in variants if not _why_not_here(each)), variants[-1])


def _why_not_ready(program: Program) -> str | None:
    """It opens the devices, which compiling never needs to do."""
    try:
        for part in program.parts or [program]:
            part.device.require()
    except Error as error:
        return str(error)
    return None


def _why_not_here(program: Program) -> str | None:
    manifest = program.manifest
    if manifest.machine not in ("", system.machine()):
        return (
            f"the model was compiled for {manifest.machine} Linux, and this is {system.machine()}"
        )
    if lacking := [name for name in manifest.features if name not in system.cpu_features()]:
        return f"the model needs {', '.join(lacking)}, which this CPU lacks; compile it again here"
    return next(filter(None, map(_why_not_here, program.parts)), None)
