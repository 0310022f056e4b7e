"""Checks MSC's configuration, and reads its tools' strategies."""

import difflib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from tilewright.errors import Error
from tilewright.graph.ir import Call
from tilewright.tvm.msc_info import op_type, with_bias


class MSCFramework:
    MSC, TVM, TORCH, TENSORFLOW, TENSORRT = "msc", "tvm", "torch", "tensorflow", "tensorrt"


class MSCStage:
    SETUP, PREPARE, PARSE, BASELINE = "setup", "prepare", "parse", "baseline"
    OPTIMIZE, COMPILE, SUMMARY = "optimize", "compile", "summary"


class ToolType:
    PRUNER, QUANTIZER, DISTILLER, TRACKER = "pruner", "quantizer", "distiller", "tracker"


class QuantizeStage:
    GATHER, CALIBRATE = "gather", "calibrate"


RUN_STAGES = (MSCStage.BASELINE, MSCStage.OPTIMIZE, MSCStage.COMPILE)

# Each tool's methods, with the options that they take.
_METHODS: dict[str, dict[str, Sequence[str]]] = {
    ToolType.PRUNER: {"per_channel": ["density"]},
    ToolType.QUANTIZER: dict.fromkeys(
        "gather_maxmin gather_max_per_channel calibrate_maxmin gather_kl_divergence "
        "calibrate_kl_divergence quantize_normal dequantize_normal".split(),
        (),
    ),
    ToolType.DISTILLER: {"loss_lp_norm": []},
    ToolType.TRACKER: {"save_compared": ["compare_to"]},
}
_PROFILE = {
    "check": dict.fromkeys(("atol", "rtol", "err_rate")),
    "benchmark": dict.fromkeys(("repeat", "warm_up")),
}
_STAGE = {"run_type": None, "profile": _PROFILE}
# A key's value is None, or else the keys that its own value may have.
_KEYS = {
    **dict.fromkeys(("workspace", "verbose", "model_type", "inputs", "outputs", "tools")),
    "dataset": {"prepare": dict.fromkeys(("loader", "max_batch", "max_iter"))},
    "prepare": {"profile": _PROFILE},
    "parse": {},
    "baseline": _STAGE,
    "optimize": _STAGE,
    "compile": _STAGE
    | {"run_config": dict.fromkeys(("target", "threads", "precision", "database"))},
}
_TOOL = {"plan_file": None, "strategys": None, "options": {"max_iter": None}}
_STRATEGY = {
    "methods": dict.fromkeys(("input", "output", "weights", "tensor", "mark")),
    **dict.fromkeys(("op_types", "op_names", "marks", "stages")),
}


def _require_among(value: Any, known: Collection[str], where: str) -> None:
    if not isinstance(value, str) or value not in known:
        near = difflib.get_close_matches(str(value), known, 1)
        hint = f"did you mean {near[0]!r}?" if near else f"it takes {list(known)}"
        raise Error(f"{where}: {value!r} is not known; {hint}")


def _check_keys(config: Any, keys: Mapping[str, Any], where: str) -> None:
    if not isinstance(config, Mapping):
        raise Error(f"{where} must be a dict, not {config!r}")
    for key, value in config.items():
        _require_among(key, keys, where)
        if keys[key] is not None:
            _check_keys(value, keys[key], f"{where}[{key!r}]")


@dataclass(frozen=True)
class Strategy:
    """`methods` have their options."""

    methods: dict[str, dict[str, Any]]
    op_types: Sequence[str]
    op_names: Sequence[str]

    def selects(self, call: Call) -> bool:
        """A name is that of a torch module, or a pattern for the names in a plan."""
        kind, name = op_type(call), str(call.source)
        is_named = any(repr(x) in name or fnmatchcase(name, x) for x in self.op_names)
        is_typed = not {kind, with_bias(kind)}.isdisjoint(self.op_types)
        return (is_named or not self.op_names) and (is_typed or not self.op_types)


@dataclass(frozen=True)
class Tool:
    kind: str
    plan_file: str | None
    strategies: list[Strategy]
    options: Mapping[str, Any]

    def selects(self, call: Call) -> bool:
        return not self.strategies or any(x.selects(call) for x in self.strategies)


def _strategy(config: Any, kind: str, where: str) -> Strategy:
    _check_keys(config, _STRATEGY, where)
    methods: dict[str, dict[str, Any]] = {}
    for method in config.get("methods", {}).values():
        options = dict(method) if isinstance(method, Mapping) else {"method_name": method}
        _require_among(name := options.pop("method_name", None), _METHODS[kind], where)
        _check_keys(options, dict.fromkeys(_METHODS[kind][name]), f"{where}, {name}")
        methods[name] = methods.get(name, {}) | options
    if kind == ToolType.PRUNER:
        density = methods.get("per_channel", {}).get("density")
        if not isinstance(density, int | float) or not 0 < density <= 1:
            raise Error(f"{where}: the density must be above 0 and at most 1, not {density!r}")
    lists = (config.get(key, []) for key in ("op_types", "op_names"))
    return Strategy(methods, *([x] if isinstance(x, str) else x for x in lists))


def read_tools(config: Any) -> list[Tool]:
    """It checks the whole configuration."""
    _check_keys(config, _KEYS, "config")
    if missing := [key for key in ("model_type", "inputs", "outputs") if key not in config]:
        raise Error(f"config has no {missing[0]!r}")
    engines = MSCFramework.TORCH, MSCFramework.TVM
    _require_among(config["model_type"], engines, "config['model_type']")
    for stage in RUN_STAGES:
        kind = config.get(stage, {}).get("run_type", MSCFramework.TVM)
        _require_among(
            kind,
            (*engines, MSCFramework.MSC, MSCFramework.TENSORRT),
            f"config[{stage!r}]['run_type']",
        )
    if not all(isinstance(x, list | tuple) and len(x) == 3 for x in config["inputs"]):
        raise Error("each of config['inputs'] must be [name, shape, dtype]")
    tools: list[Tool] = []
    for number, tool in enumerate(config.get("tools", [])):
        where = f"config['tools'][{number}]"
        _check_keys(tool, {"tool_type": None, "tool_config": _TOOL}, where)
        _require_among(kind := tool.get("tool_type"), _METHODS, where)
        if kind in (x.kind for x in tools):
            raise Error(f"{where}: there is already a {kind}")
        own = tool.get("tool_config", {})
        strategies = [_strategy(x, kind, where) for x in own.get("strategys", [])]
        tools.append(Tool(kind, own.get("plan_file"), strategies, own.get("options", {})))
    return tools
