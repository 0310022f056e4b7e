"""The stages of a compression: parse, prepare, baseline, optimize and compile."""

import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from tilewright import arith, pipeline
from tilewright.bench.peers import import_optional
from tilewright.bench.timing import pooled_error
from tilewright.bench.tolerance import FAST_TOLERANCE
from tilewright.compression import guard, measuring, statistics
from tilewright.compression.latency import counts_for_latency
from tilewright.compression.layers import by_name, is_layer, is_table, prepared
from tilewright.compression.plans import Plan
from tilewright.compression.pruning import Cut, Pruner, Pruning, counts_for_share
from tilewright.compression.quantizing import Quantizer
from tilewright.compression.report import LayerReport, Report
from tilewright.compression.samples import Feed, Samples, Spool
from tilewright.compression.settings import FLOAT, Quantizing, Settings, calibrate, parse_settings
from tilewright.compression.tracking import Tracker
from tilewright.compression.trainable import trainable, with_weights
from tilewright.errors import Error
from tilewright.graph.dataflow import Graph
from tilewright.graph.ir import Call, Constant
from tilewright.graph.layers import channel_axis
from tilewright.progress import Track, untracked
from tilewright.runtime.model import Model
from tilewright.target import Target, parse_target

Chosen = Callable[[Call], bool]


def _every(call: Call) -> bool:
    return True


class Compression:
    """Use it in a `with`, and call `prepare`, `baseline`, any tools, `optimize` and `compile`.

    `graph` is the float model so far, and `settings` say how it is to be quantised.
    """

    def __init__(self, source: Graph, target: Target, track: Track = untracked) -> None:
        self.target, self._track, self._files = target, track, ExitStack()
        is_host = target.isa.runs_here and not (target.gpu or target.engine)
        self._host = target if is_host else parse_target("cpu", target.threads)
        self._timed_on = target if target.gpu or target.engine else self._host
        self.graph = self._original = prepared(source)
        self.settings: Settings = {}
        self.seconds: dict[str, float] = {}
        self.errors: dict[str, float] = {}
        self._unsaved: list[Plan] = []
        self._after_guard: Callable[[], None] = lambda: None
        self._losses: list[tuple[float, float]] = []
        self.written: list[Path] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._files.close()

    @contextmanager
    def _timed(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        for _ in self._track([stage], stage.title()):
            yield
        self.seconds[stage] = self.seconds.get(stage, 0) + time.perf_counter() - start

    def _temporary(self) -> Any:
        return self._files.enter_context(tempfile.TemporaryFile())

    def _feeds(self) -> Iterator[Feed]:
        return map(self.samples.__getitem__, self.samples.calibration)

    def prepare(self, data: Any) -> None:
        with self._timed("prepare"):
            self.samples = Samples(self._temporary(), data, self.graph.inputs)

    def baseline(self, metric: measuring.Metric | None, tracker: Tracker | None) -> Model:
        self._tracker = tracker
        with self._timed("baseline"):
            exact = replace(self._host, precision="float32")
            self.model = measuring.build(self.graph, exact)
            self.judge = measuring.Judge(self.model, self.samples, Spool(self._temporary()), metric)
            self._record("baseline", self.graph, exact)
        return self.model

    def _record(self, stage: str, graph: Graph, target: Target) -> None:
        if self._tracker and target.isa.runs_here:
            self._tracker.record(stage, graph, self.samples[self.judge.judged[0]], target)

    def prune(self, options: Pruning, plan: Plan, then: Quantizing | None = None) -> dict[str, Cut]:
        """A latency is that of the model as it will `then` be quantised."""

        def parse(content: Any) -> tuple[dict[str, Cut], Graph]:
            cuts = {name: Cut(**cut) for name, cut in content.items()}
            return cuts, pruner.graph(cuts)

        def finish(graph: Graph) -> Model:
            settings = calibrate(graph, [self.samples[0]], self._host, then, _every) if then else {}
            return measuring.build(Quantizer(graph).graph(settings), self._timed_on)

        if self.settings:
            raise Error("pruning must come before quantising")
        with self._timed("optimize.prune"):
            pruner = Pruner(self.graph)
            stored = plan.read("prune", asdict(options), self.graph, parse)
            if stored is None:
                if not options.by_weights:
                    data = {x.args[0]: channel_axis(x) for x in pruner.layers.values()}
                    pruner.found = statistics.gather(self.graph, data, self._feeds(), self._host)
                cells = pruner.cells(options.multiple or self.target.lanes())
                if options.latency is None:
                    counts = counts_for_share(cells, options)
                else:
                    counts = counts_for_latency(pruner, cells, options.latency, finish, self.judge)
                content = {name: vars(cut) for name, cut in pruner.cuts(counts).items()}
                if not content and options.latency is None:
                    raise Error(
                        "no channel can be pruned: each layer is too narrow for that share, or is"
                        " tied to an output, a norm or an operator that needs all its channels"
                    )
                plan.put("prune", asdict(options), self.graph, content)
                stored = parse(content)
            cuts, self.graph = stored
            self._unsaved.append(plan)
            if self._tracker:
                masks = pruner.kept(cuts).items()
                kept = {getattr(x, "source", ""): (pruner.channels[x].axis, y) for x, y in masks}
                self._tracker.drop_channels(kept)
        return cuts

    def quantize(self, options: Quantizing, plan: Plan, is_chosen: Chosen = _every) -> Settings:
        def parse(content: Any) -> Settings:
            return parse_settings(content["layers"], plan.attached(content["nudges"]), graph)

        def put() -> None:
            layers = {name: dict(vars(x)) for name, x in self.settings.items()}
            nudges = {k: y for k, x in layers.items() if (y := x.pop("nudges")) is not None}
            content = {"layers": layers, "nudges": plan.attach(nudges)}
            plan.put("quantize", options.in_plan, graph, content)

        graph = self.graph
        with self._timed("optimize.quantize"):
            stored = plan.read("quantize", options.in_plan, graph, parse)
            self.settings = stored or calibrate(
                graph, self._feeds(), self._host, options, is_chosen
            )
        if stored is None:
            self._unsaved.append(plan)
            self._after_guard = put
        return self.settings

    def distill(self, epochs: int, plan: Plan) -> dict[str, Any]:
        def parse(content: Any) -> tuple[Any, dict[str, Any]]:
            weights = plan.attached(content["weights"])
            for name, old in trainable(self.graph).items():
                if Constant(weights[name]).type != old.type or not np.isfinite(weights[name]).all():
                    raise Error(f"the stored {name} do not fit")
            return content, weights

        options = {"epochs": epochs}
        with self._timed("optimize.distill"):
            stored = plan.read("distill", options, self.graph, parse)
            if stored is None:
                import_optional("torch")
                from tilewright.compression.distilling import distil

                summary = vars(distil(self.graph, self.settings, epochs, self.judge, self._host))
                stored = summary | {"weights": plan.attach(summary["weights"])}, summary["weights"]
                plan.put("distill", options, self.graph, stored[0])
            self.graph = with_weights(self.graph, {k: Constant(x) for k, x in stored[1].items()})
        self._unsaved.append(plan)
        self._losses.append((stored[0]["first_loss"], stored[0]["last_loss"]))
        return dict(stored[0])

    def optimize(self, max_error: float | None) -> Model:
        """Builds what the tools made for this machine, and holds its error."""
        quantizer = Quantizer(self.graph)

        def error_of(settings: Settings) -> float:
            self.result = quantizer.graph(settings)
            self.model = measuring.build(self.result, self._host)
            self.errors["optimize"] = self.judge.error(self.model)
            return self.errors["optimize"]

        with self._timed("optimize"):
            if max_error is None:
                error_of(self.settings)
            elif not self.samples.held_out:
                raise Error("the guard needs at least two samples; give more, or max_error=None")
            else:
                parts = error_of, max_error, self.judge, self._host
                self.settings = guard.hold(self.graph, self.settings, *parts)
            self._after_guard()
            self._record("optimize", self.result, self._host)
            for plan in dict.fromkeys(self._unsaved):
                self.written += plan.save()
        return self.model

    def compile(self, target: Target, database: Any = None) -> Model:
        """Builds for the real target. Where that can run, it must agree with the optimize stage."""
        with self._timed("compile"):
            checked = self.model
            if target != self._host or database is not None:
                self.model = Model(
                    pipeline.build_tuned(self.result, target, database), target.threads
                )
            if self.model.runs_here:
                numbers = self.judge.judged if self.model is not checked else ()
                feeds = map(self.samples.__getitem__, numbers)
                off = pooled_error((checked.run(x), self.model.run(x)) for x in feeds)
                self.errors["compile"] = off
                if off and not off <= self._allowed_drift(checked):
                    raise Error(f"the compiled model differs from the optimized one by {off:.3g}")
                self._record("compile", self.result, target)
        return self.model

    def _allowed_drift(self, checked: Model) -> float:
        """Float layers round differently on another target, which moves some later bytes by one."""
        feeds = ((self.judge.expected(k), self.samples[k]) for k in self.judge.judged)
        own = pooled_error((wanted, checked.run(x)) for wanted, x in feeds)
        return FAST_TOLERANCE + own * bool(self.settings)

    def report(self) -> Report:
        before, layers = by_name(self._original), []
        for call in self.graph.calls():
            if is_layer(call) or is_table(call):
                name, axis = str(call.source), channel_axis(call)
                precision = self.settings[name].precision if name in self.settings else FLOAT
                channels = (arith.estimate(x.shape[axis]) for x in (before[name], call))
                layers.append(LayerReport(name, precision, *channels))
        models = [self.judge.original, self.model]
        if self._timed_on is not self._host and self.model.runs_here:
            models[0] = measuring.build(self._original, replace(self.target, precision="float32"))
        times = self.judge.seconds(models) if self.model.runs_here else [None, None]
        return Report(
            error=self.errors["optimize"],
            samples=len(self.samples),
            held_out=len(self.samples.held_out),
            original_bytes=models[0].program.weight_bytes,
            compressed_bytes=models[1].program.weight_bytes,
            original_seconds=times[0],
            compressed_seconds=times[1],
            layers=layers,
            distillation_losses=self._losses[-1] if self._losses else None,
            tracked=self._tracker.comparisons if self._tracker else [],
            stage_seconds=self.seconds,
        )
