"""Describes a graph with MSC's names for operators and layouts."""

from collections import Counter
from typing import Any

from tilewright.graph.dataflow import Graph
from tilewright.graph.ir import Call, Constant, Node
from tilewright.ops import elementwise as ew
from tilewright.ops import movement, normalization, reduction, window
from tilewright.ops.matmul import matmul
from tilewright.runtime.program import Program

_WINDOWED = {window.conv: "conv", window.max_pool: "max_pool", window.average_pool: "avg_pool"}
_RENAMED = {movement.transpose: "permute_dims", movement.concatenate: "concat"}
_RENAMED |= {normalization.normalize: "nn.layer_norm"}
_RENAMED |= {op: f"nn.{op.name}" for op in (ew.relu, ew.gelu, ew.silu, normalization.softmax)}


def op_type(call: Call) -> str:
    if call.op in _WINDOWED:
        return f"nn.{_WINDOWED[call.op]}{call.rank - 2}d"
    if call.op is matmul and isinstance(call.args[1], Constant):
        return "msc.linear"
    if (
        call.op is reduction.mean
        and call.rank > 2
        and call.attrs["axes"] == (*range(2, call.rank),)
    ):
        return f"nn.adaptive_avg_pool{call.rank - 2}d"
    return _RENAMED.get(call.op, str(call.op.name))


def with_bias(name: str) -> str:
    is_layer = name.startswith(("nn.conv", "msc.linear"))
    return f"msc.{name.partition('.')[2]}_bias" if is_layer else name


def _counts(graph: Graph) -> dict[str, int]:
    """A bias is part of its layer. A batch norm is a scale and a shift here, but a tuple in MSC."""
    names: dict[Node, list[str]] = {x: ["input"] for x in graph.inputs}
    for call in graph.calls():
        names[call], first = [op_type(call)], call.args[0] if call.args else call
        if call.op is ew.add and isinstance(call.args[1], Constant) and isinstance(first, Call):
            is_norm = "batchnorm" in str(call.source).lower().replace("_", "").split()[0]
            if first.op is ew.multiply and is_norm:
                names[first], names[call] = ["nn.batch_norm"], ["get_item"]
            elif names[first] and with_bias(names[first][0]) != names[first][0] == op_type(first):
                names[first], names[call] = [with_bias(names[first][0])], []
    counts = Counter(name for each in names.values() for name in each)
    return {"total": counts.total(), **counts}


def _layouts(graph: Graph) -> dict[Node, str]:
    """Convolutions name the axes, and other operators hand the names on."""
    found: dict[Node, str] = {}
    for call in graph.calls():
        given = next((found[x] for x in call.args if x in found and x.rank == call.rank), "")
        if call.op in _WINDOWED:
            space = "DHW"[5 - call.rank :]
            given = f"N{space}C" if call.attrs["channels_last"] else f"NC{space}"
            found.setdefault(call.args[0], given)
        elif call.op is movement.transpose:
            given = given and "".join(given[axis] for axis in call.attrs["order"])
        elif call.op is movement.reshape and call.shape != call.args[0].shape:
            source = found.get(call.args[0], "")
            is_flat = call.rank == 2 and call.shape[0] == call.args[0].shape[0]
            given = source[0] + source[-1] if source and is_flat else ""
        if given:
            found[call] = given
    return found


def model_info(graph: Graph) -> dict[str, Any]:
    layouts = _layouts(graph)

    def described(name: str, x: Node) -> dict[str, Any]:
        shape = [int(size) if isinstance(size, int) else str(size) for size in x.shape]
        return {"name": name, "shape": shape, "dtype": x.dtype, "layout": layouts.get(x, "")}

    return {
        "inputs": [described(x.name, x) for x in graph.inputs],
        "outputs": [described(*pair) for pair in graph.results.items()],
        "nodes": _counts(graph),
    }


def partitioned_info(info: dict[str, Any], program: Program) -> dict[str, Any]:
    """Each part that an engine runs is one node, and so is each kernel between those."""
    names = ["input"] * len(info["inputs"])
    for part in program.parts:
        engine, steps = part.manifest.engine, part.manifest.steps
        names += [f"msc_{engine['name']}"] if engine else [x.kernel.split()[0] for x in steps]
    if not any(part.manifest.engine for part in program.parts):
        return info
    outputs = [output | {"layout": ""} for output in info["outputs"]]
    return info | {"outputs": outputs, "nodes": {"total": len(names), **Counter(names)}}
