"""AutoTVM's tasks, tuners and logs, on the one tuner.

A task is one operator alone. Its log holds decisions for a layer, which a build applies to that
layer whatever is fused around it.
"""

import functools
import json
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tilewright import target as core
from tilewright.bench.racing import PROMISING
from tilewright.database import Database
from tilewright.errors import Error
from tilewright.executor.history import ApplyChooser
from tilewright.executor.prepare import prepare
from tilewright.graph import ir, operators, walk
from tilewright.graph.module import IRModule
from tilewright.graph.passes.expand import expand
from tilewright.graph.passes.manager import PassContext
from tilewright.graph.passes.optimize import optimize
from tilewright.loop.stmt import Function
from tilewright.ops.operator import TensorType
from tilewright.program.records import Records, target_key, warn
from tilewright.runtime.files import replacing
from tilewright.schedule import Trace
from tilewright.tuning import tasks
from tilewright.tuning.search import Effort, Search, search_alone
from tilewright.tvm.meta_schedule_front import measuring_threads
from tilewright.tvm.targets import Target

LOG_VERSION = 1

_UNPACKED = "dense_nopack.x86"
_CPU_TEMPLATES = {
    "nn.conv1d": ["conv1d_ncw.x86"],
    "nn.conv2d": ["conv2d_NCHWc.x86"],
    "nn.conv2d_transpose": ["conv2d_NCHWc.x86"],
    "nn.conv3d": ["conv3d_ncdhw.x86"],
    "nn.dense": [_UNPACKED, "dense_pack.x86"],
    "nn.batch_matmul": ["batch_matmul.x86"],
}
_LEAST_LARGE_BATCH = 32
_MOST_STEM_CHANNELS = 4


class Task:
    def __init__(self, name: str, call: ir.Call, target: Target) -> None:
        self.name, self.target, self._call = name, target, call
        self.args = (*(arg.type for arg in call.args), call.attributes)
        self.workload = (name, call.op.name, *self.args)

    @functools.cached_property
    def kernel(self) -> tasks.Task:
        """The operator's heaviest kernel, with its tensors laid out as they are inside a model."""
        (data, weights), attrs = self._call.args, self._call.attrs
        x = inner = ir.Var("x", data.type)
        is_moved = attrs.get("data_layout", "").startswith("NC") and data.shape[1] not in range(
            _MOST_STEM_CHANNELS + 1
        )
        transpose, last = operators.get("transpose"), (0, *range(2, data.rank), 1)
        if is_moved:
            x = ir.Var("x", TensorType(tuple(data.shape[axis] for axis in last), data.dtype))
            inner = transpose(x, [last.index(axis) for axis in range(data.rank)])
        w: ir.Node = ir.Var("w", weights.type)
        if self.name != _UNPACKED and self._call.op.name != "nn.batch_matmul":
            values = np.random.default_rng(0).standard_normal(weights.type.concrete_shape)
            w = ir.Constant(values.astype(weights.dtype))
        y = ir.Call(self._call.op, [inner, w], attrs)
        body = (
            transpose(y, last)
            if "data_layout" in attrs and attrs.data_layout.startswith("NC")
            else y
        )
        module = IRModule.from_expr(ir.Function(walk.free_vars(body), body))
        found, _ = tasks.extract_tasks(optimize(expand(module)), self.target.for_compiler())
        if not found:
            raise Error(f"{self} has nothing to tune")
        return max(found, key=lambda task: task.default.cycles)

    @property
    def config_space(self) -> range:
        return range(min(math.prod(len(x) + 1 for x in self.kernel.knobs.values()), sys.maxsize))

    @property
    def flop(self) -> int:
        return 2 * sum(space.terms for space in self.kernel.spaces)

    def __repr__(self) -> str:
        return f"Task({self.name}, {', '.join(map(str, self.args[:-1]))})"


def _template_names(call: ir.Call, target: Target) -> list[str]:
    op, data = call.op.name, call.args[0]
    if "gpu" in target.keys:
        if op != "nn.dense":
            return [f"{op.removeprefix('nn.')}.gpu"]
        if (data.dtype, call.dtype) == ("int8", "int32"):
            return ["dense_int8.cuda"]
        is_large = isinstance(data.shape[0], int) and data.shape[0] >= _LEAST_LARGE_BATCH
        return ["dense_small_batch.gpu", *["dense_large_batch.gpu"] * is_large]
    if op == "nn.conv2d" and 1 < call.attrs.groups == data.shape[call.attrs.data_layout.index("C")]:
        return ["depthwise_conv2d_NCHWc.x86"]
    return _CPU_TEMPLATES[op]


def extract_from_multiple_program(
    mods: Sequence[Any],
    params: Sequence[Mapping[str, Any] | None],
    target: Any,
    target_host: Any = None,
    ops: Sequence[Any] | None = None,
) -> list[Task]:
    if len(mods) != len(params):
        raise Error(f"{len(mods)} programs need as many dicts of parameters, not {len(params)}")
    found: dict[object, Task] = {}
    for mod, values in zip(mods, params, strict=True):
        with PassContext(3):
            nodes = [node for x in prepare(mod, values).calls for node in walk.all_nodes(x.op)]
        for call in (node for node in nodes if isinstance(node, ir.Call)):
            if getattr(call.op, "name", "") in _CPU_TEMPLATES and (ops is None or call.op in ops):
                for name in _template_names(call, Target(target)):
                    task = Task(name, call, Target(target))
                    found.setdefault(task.workload, task)
    return list(found.values())


def extract_from_program(
    mod: Any, params: Any, target: Any, target_host: Any = None, ops: Sequence[Any] | None = None
) -> list[Task]:
    return extract_from_multiple_program([mod], [params], target, target_host, ops)


class MeasureInput(NamedTuple):
    target: Target
    task: Task
    config: Mapping[str, Any]


class MeasureResult(NamedTuple):
    """`ratio` is the time over the default schedule's."""

    costs: tuple[float, ...]
    error_no: int
    ratio: float | None


class LocalBuilder:
    """Its options have no effect: the tuner chooses its own workers, time limits and repeats."""

    def __init__(self, *args: Any, **options: Any) -> None:
        self.options = options


class LocalRunner(LocalBuilder):
    pass


def measure_option(builder: Any, runner: Any) -> dict[str, Any]:
    if not all(x == "local" or isinstance(x, LocalBuilder) for x in (builder, runner)):
        raise Error("only LocalBuilder and LocalRunner exist")
    return {"builder": builder, "runner": runner}


Callback = Callable[["RandomTuner", list[MeasureInput], list[MeasureResult]], None]


class RandomTuner:
    _search = "random"

    def __init__(self, task: Task, **options: Any) -> None:
        self.task, self.best_flops, self.trials = task, 0.0, 0
        self.best_config: Mapping[str, Any] | None = None

    def tune(
        self,
        n_trial: int,
        measure_option: Any = None,
        early_stopping: int | None = None,
        callbacks: Sequence[Callback] = (),
    ) -> None:
        kernel = self.task.kernel

        def on_trial(search: Search) -> None:
            known = search.histories[kernel]
            trial, best = known.trials[-1], known.best
            self.trials, self.best_config = (
                self.trials + 1,
                json.loads(best.decisions if best else "{}"),
            )
            self.best_flops = self.task.flop / (known.default_seconds * known.ratio)
            known.is_exhausted |= known.trials_since_gain >= (early_stopping or math.inf)
            given = MeasureInput(self.task.target, self.task, json.loads(trial.decisions))
            result = MeasureResult(
                (trial.seconds or math.inf,), trial.failure is not None, trial.ratio
            )
            for callback in callbacks:
                callback(self, [given], [result])

        with Database(None) as database:
            effort = Effort(self._search, trials_each=n_trial)
            search_alone(kernel, measuring_threads(), database, effort, on_trial)


class GuidedTuner(RandomTuner):
    _search = "evolution"


def log_to_file(file_out: str) -> Callback:
    def append(
        tuner: RandomTuner, inputs: list[MeasureInput], results: list[MeasureResult]
    ) -> None:
        kernel = tuner.task.kernel
        for given, result in zip(inputs, results, strict=True):
            layers = {
                space.key: kernel.own(given.config, n) for n, space in enumerate(kernel.spaces)
            }
            entry = {"version": LOG_VERSION, "target": _setting(kernel.target), "layers": layers}
            try:
                with open(file_out, "a", encoding="utf-8") as file:
                    print(json.dumps(entry | {"ratio": result.ratio}), file=file)
            except OSError as error:
                raise Error(f"{file_out}: cannot write the log: {error.strerror}") from None

    return append


def progress_bar(total: int, prefix: str = "", si_prefix: str = "G") -> Callback:
    def show(tuner: RandomTuner, *measured: object) -> None:
        line = f"{prefix} best {tuner.best_flops / 1e9:.1f} GFLOP/s, trial {tuner.trials}/{total}"
        print("\r" + line, end="\n" * (tuner.trials == total), flush=True)

    return show


def _setting(target: core.Target) -> str:
    return f"{target_key(target)}, {target.threads} thread(s)"


def _best_entries(path: str) -> list[dict[str, Any]]:
    """The fastest for each target and task."""
    best: dict[object, dict[str, Any]] = {}
    try:
        lines = Path(path).read_text("utf-8-sig").splitlines()
    except (OSError, ValueError) as error:
        raise Error(f"{path}: cannot read the log: {error}") from None
    for number, line in enumerate(lines, 1):
        try:
            entry = json.loads(line)
            key, ratio = (
                (entry["target"], *entry["layers"].keys()),
                float(entry["ratio"] or math.inf),
            )
            if entry["version"] != LOG_VERSION:
                raise Error(f"{path}: log version {entry['version']} needs a newer Tilewright")
        except (ValueError, LookupError, TypeError, AttributeError):
            if line.strip():
                warn(f"line {number} of {path} is not a record of Tilewright's")
            continue
        if key not in best or ratio < (best[key]["ratio"] or math.inf):
            best[key] = entry
    return list(best.values())


def pick_best(in_file: str, out_file: str) -> None:
    """Records that are already in `out_file` compete too."""
    entries = [
        x
        for path in (out_file, in_file)
        if path == in_file or Path(path).exists()
        for x in _best_entries(path)
    ]
    with replacing(Path(out_file)) as file:
        file.write("".join(json.dumps(entry) + "\n" for entry in entries).encode())


def apply_history_best(records: str) -> ApplyChooser:
    entries = _best_entries(records)

    def chooser(target: core.Target) -> Records:
        fitting = [entry for entry in entries if entry["target"] == _setting(target)]
        if not fitting:
            warn(f"{records} has no record for {_setting(target)}")
        gains = [entry for entry in fitting if (entry["ratio"] or 1) < PROMISING]
        known = {key: own for entry in gains for key, own in entry["layers"].items()}

        def find(function: Function) -> Trace | None:
            task = tasks.Task(function, target)
            decisions = {
                f"{number}.{name}": value
                for number, space in enumerate(task.spaces)
                for name, value in known.get(space.key, {}).items()
            }
            if (point := task.point(decisions)) is None:
                raise Error("its decisions are not in the kernel's space")
            return task.scheduled(point)[1] if decisions else None

        return Records(find)

    return ApplyChooser(chooser)
