"""MSC's manager, as a front on the stages of compression."""

import functools
import itertools
import json
import statistics
import time
import timeit
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from tilewright import pipeline
from tilewright.bench.peers import import_optional
from tilewright.compression.layers import layers_of
from tilewright.compression.plans import Plan
from tilewright.compression.pruning import Pruning
from tilewright.compression.samples import Feed
from tilewright.compression.settings import Quantizing
from tilewright.compression.stages import Compression
from tilewright.compression.tracking import Tracker
from tilewright.errors import Error
from tilewright.graph import build
from tilewright.graph.dataflow import Graph
from tilewright.graph.ir import Node, Var
from tilewright.loop.evaluate import Array
from tilewright.runtime.files import replacing
from tilewright.runtime.model import Model
from tilewright.target import parse_target
from tilewright.tvm.msc_config import RUN_STAGES, MSCFramework, MSCStage, Tool, ToolType, read_tools
from tilewright.tvm.msc_info import model_info, partitioned_info
from tilewright.tvm.msc_workspace import MSCDirectory

_CHANNEL_MULTIPLE, _RANDOM_BATCHES, _TRACKED_LIMIT = 8, 5, 1e-2


def dict_equal(first: Any, second: Any) -> bool:
    """Types must be equal too."""
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(dict_equal(first[k], second[k]) for k in first)
    return type(first) is type(second) and bool(first == second)


@dataclass(frozen=True)
class Runtime:
    model: Model
    model_info: dict[str, Any]

    def run(self, inputs: Mapping[str, Any] | Sequence[Any], ret_type: str = "dict") -> Any:
        names = [spec.name for spec in self.model.inputs]
        feed = inputs if isinstance(inputs, Mapping) else dict(zip(names, inputs, strict=False))
        results = self.model.run(feed)
        return results if ret_type == "dict" else list(results.values())


class MSCManager:
    """A fault in `config` is raised at once. One in a stage ends up in `report`."""

    def __init__(self, model: Any, config: Mapping[str, Any]) -> None:
        self._tools, self._model, self._config = read_tools(config), model, config
        self.model_type = config["model_type"]
        self.optimize_type, self.compile_type = (
            config.get(stage, {}).get("run_type", self.model_type)
            for stage in ("optimize", "compile")
        )
        given = config.get("workspace")
        self.workspace = given if isinstance(given, MSCDirectory) else MSCDirectory(given)
        self.report: dict[str, Any] = {"success": False, "info": {}, "duration": {}}
        self._runtime: Runtime | None = None

    def get_runtime(self) -> Runtime:
        if self._runtime is None:
            raise Error(f"no stage has been built: {self.report.get('err_msg', 'call run_pipe')}")
        return self._runtime

    def destory(self) -> None:
        self.workspace.destory()

    def run_pipe(self) -> dict[str, Any]:
        self.workspace.create()
        path, start = self.workspace.claim("report.json"), time.perf_counter()
        self.report = {"success": True, "info": {}, "duration": {}}
        try:
            self._run()
        except Exception as error:  # The model and the loader are the user's code.
            self.report |= {
                "success": False,
                "err_msg": str(error),
                "err_info": traceback.format_exc(),
            }
        self.report["duration"]["total"] = time.perf_counter() - start
        with replacing(path) as file:
            file.write(json.dumps(self.report, indent=2).encode())
        return self.report

    def _run(self) -> None:
        config, start = self._config, time.perf_counter()
        options = dict(config.get("compile", {}).get("run_config", {}))
        database, graph = options.pop("database", None), self._parsed()
        given = options.pop("target", "cpu")
        is_offloaded = {
            x: config.get(x, {}).get("run_type") == MSCFramework.TENSORRT for x in RUN_STAGES
        }
        engine = given if str(given).startswith(MSCFramework.TENSORRT) else MSCFramework.TENSORRT
        offloaded = parse_target(engine, **options) if any(is_offloaded.values()) else None
        target = parse_target(engine if is_offloaded[MSCStage.COMPILE] else given, **options)
        self._strictest = offloaded or target

        def for_stage(stage: str, model: Model, graph: Graph) -> Model:
            if offloaded and is_offloaded[stage]:
                return Model(pipeline.build_source(graph, offloaded), target.threads)
            return model

        # Tools may share a file.
        self._info, self._plan = model_info(graph), functools.cache(Plan)
        with Compression(graph, parse_target("cpu", target.threads)) as stages:
            self._stages, self._golden = stages, functools.cache(self._native)
            stages.seconds[MSCStage.PARSE] = time.perf_counter() - start
            try:
                stages.prepare(self._data())
                stages.baseline(None, tracker := self._tracker())
                self._profile(MSCStage.PREPARE, lambda: self._native(0))
                self._built(
                    MSCStage.BASELINE, for_stage(MSCStage.BASELINE, stages.model, graph), True
                )
                if MSCStage.OPTIMIZE in config or MSCStage.COMPILE in config:
                    applied = [self._apply(x) for x in self._tools if x.kind != ToolType.TRACKER]
                    model = for_stage(MSCStage.OPTIMIZE, stages.optimize(None), stages.result)
                    self._built(MSCStage.OPTIMIZE, model, not applied)
                if MSCStage.COMPILE in config:
                    self._built(MSCStage.COMPILE, stages.compile(target, database), not applied)
                self._summarise(tracker)
            finally:
                self.workspace.note(stages.written)
                for name, seconds in stages.seconds.items():
                    stage, _, part = name.partition(".")
                    times = self.report["duration"].setdefault(stage, {"total": 0})
                    times |= {"total": times["total"] + seconds} | ({part: seconds} if part else {})

    def _parsed(self) -> Graph:
        """With the configuration's names."""
        inputs, outputs = self._config["inputs"], self._config["outputs"]
        examples = tuple(np.zeros(shape, dtype) for _, shape, dtype in inputs)
        is_torch = self.model_type == MSCFramework.TORCH
        graph = pipeline.read(self._model, (examples if is_torch else None, None, None), None)[0]
        wanted = [(x.shape, x.dtype.name) for x in examples]
        if [(x.shape, x.dtype) for x in graph.inputs] != wanted or len(graph.results) != len(
            outputs
        ):
            types = [x.type for x in graph.inputs]
            raise Error(f"the model takes {types}, and has {len(graph.results)} output(s)")
        renamed = {
            x: Var(name, x.type) for x, (name, _, _) in zip(graph.inputs, inputs, strict=True)
        }
        new: dict[Node, Node] = dict(renamed.items())
        graph = graph.rebuild(lambda call, args: build.recall(call, [new.get(x, x) for x in args]))
        results = {k: new.get(x, x) for k, x in zip(outputs, graph.results.values(), strict=True)}
        hidden = {name: graph.outputs[name] for name in graph.measured}
        return replace(graph, inputs=tuple(renamed.values()), outputs=hidden | results)

    def _data(self) -> Any:
        options = self._config.get("dataset", {}).get("prepare", {})
        loader, most = options.get("loader", "from_random"), options.get("max_batch")
        if isinstance(loader, str) and loader == "from_random":
            rng, inputs = np.random.default_rng(0), self._config["inputs"]
            return (
                [rng.random(shape).astype(dtype) for _, shape, dtype in inputs]
                for _ in range(_RANDOM_BATCHES if most is None else most)
            )
        if callable(loader):
            return itertools.islice(loader(), None if most is None or most < 0 else most)
        return loader

    def _native(self, number: int) -> list[Array]:
        """The results of the model as it was given."""
        if self.model_type != MSCFramework.TORCH:
            return list(self._stages.judge.original.run(self._stages.samples[number]).values())
        torch, feed = import_optional("torch"), self._stages.samples[number]
        from tilewright.importers.pytorch.tensors import device_of, to_array, to_tensor

        with torch.no_grad():
            results = self._model(*(to_tensor(x).to(device_of(self._model)) for x in feed.values()))
        return [to_array(x) for x in torch.utils._pytree.tree_leaves(results)]

    def _tracker(self) -> Tracker | None:
        tool = next((x for x in self._tools if x.kind == ToolType.TRACKER), None)
        if tool is None:
            return None
        for stage in (MSCStage.BASELINE, MSCStage.OPTIMIZE, MSCStage.COMPILE):
            self.workspace.claim(f"{stage}.npz")
        return Tracker(tool.selects, _TRACKED_LIMIT, Path(self.workspace))

    def _apply(self, tool: Tool) -> Tool:
        stages, layers = self._stages, layers_of(self._stages.graph)
        plan = self._plan(Path(self.workspace.relpath(tool.plan_file)) if tool.plan_file else None)
        for strategy in tool.strategies:
            if not any(map(strategy.selects, layers.values())):
                raise Error(
                    f"a strategy of the {tool.kind} selects none of {[*layers][:3]} and so on"
                )
        made: Mapping[str, Any]
        if tool.kind == ToolType.PRUNER:
            shares = {
                name: 1 - strategy.methods["per_channel"]["density"]
                for strategy in tool.strategies
                for name, layer in layers.items()
                if strategy.selects(layer)
            }
            options = Pruning(0, None, shares, _CHANNEL_MULTIPLE, rounds_up=True, by_weights=True)
            step, made = "prune", stages.prune(options, plan)
        elif tool.kind == ToolType.QUANTIZER:
            is_kl = any("_kl_" in name for x in tool.strategies for name in x.methods)
            quantizing = Quantizing(calibration="kl" if is_kl else "minmax", per_tensor=True)
            step, made = (
                "quantize",
                stages.quantize(quantizing.suiting(self._strictest), plan, tool.selects),
            )
        else:
            step, made = "distill", stages.distill(tool.options.get("max_iter", 1) + 1, plan)
        self.report["info"][f"optimize.{step}"] = {"plan_num": len(made)}
        return tool

    def _profile(self, stage: str, run: Callable[[], object], place: str = "cpu") -> dict[str, Any]:
        options = self._config.get(stage, {}).get("profile", {}).get("benchmark")
        profile: dict[str, Any] = {}
        if options is not None:
            skipped, count = options.get("warm_up", 2), max(options.get("repeat", 10), 1)
            times = timeit.repeat(run, number=1, repeat=skipped + count)[skipped:]
            profile["latency"] = f"{statistics.median(times) * 1e3:.2f} ms @ {place}"
        self.report["info"][stage] = {"profile": profile}
        return profile

    def _built(self, stage: str, model: Model, is_enforced: bool) -> None:
        self._runtime, samples = (
            Runtime(model, partitioned_info(self._info, model.program)),
            self._stages.samples,
        )
        if stage not in self._config or not model.runs_here:
            return
        feed: Feed = samples[0]
        profile = self._profile(stage, lambda: model.run(feed), model.device.kind)
        self.report["info"][stage]["runtime"] = f"tilewright @ {model.device.kind}"
        if (check := self._config[stage].get("profile", {}).get("check")) is None:
            return
        limits, allowed = (
            (check.get("rtol", 1e-2), check.get("atol", 1e-2)),
            check.get("err_rate", 0),
        )
        passed = [
            wanted.shape == result.shape and np.allclose(result, wanted, *limits, equal_nan=True)
            for k in range(len(samples))
            for wanted, result in zip(self._golden(k), model.run(samples[k]).values(), strict=True)
        ]
        profile["accuracy"] = f"{sum(passed)}/{len(passed)}"
        if is_enforced and 0 <= allowed < 1 - sum(passed) / len(passed):
            raise Error(f"{stage}: only {profile['accuracy']} outputs agree with the model's own")

    def _summarise(self, tracker: Tracker | None) -> None:
        info = self.report["info"]
        for stage, error in self._stages.errors.items():
            against = MSCStage.BASELINE if stage == MSCStage.OPTIMIZE else MSCStage.OPTIMIZE
            info.setdefault(stage, {})[f"error_against_{against}"] = error
        strategies = (y for x in self._tools if x.kind == ToolType.TRACKER for y in x.strategies)
        wanted = [x.methods.get("save_compared", {}).get("compare_to") for x in strategies] or [
            None
        ]
        for each in tracker.comparisons if tracker else ():
            if any(x is None or each.against in x.get(each.stage, ()) for x in wanted):
                info.setdefault(f"{each.stage}.track", {})[each.against] = asdict(each)
