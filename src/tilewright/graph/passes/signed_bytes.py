"""Writes unsigned bytes that are centred on 128 as signed ones. No value changes."""

from tilewright.graph import build
from tilewright.graph.dataflow import Graph
from tilewright.graph.ir import Call, Constant, Node, is_call
from tilewright.ops.quantized import dequantize, quantize


def _is_centred(call: Node) -> bool:
    zero = call.args[2]
    return isinstance(zero, Constant) and zero.dtype == "uint8" and bool((zero.array == 128).all())


def with_signed_bytes(graph: Graph) -> Graph:
    zero, signed = Constant(0, "int8"), dict[Node, Node]()

    def rule(call: Call, args: list[Node]) -> Node:
        levels = args[0] if call.op is dequantize and _is_centred(call) else None
        if not (isinstance(levels, Call) and is_call(levels, quantize) and _is_centred(levels)):
            return build.recall(call, args)
        if levels not in signed:
            signed[levels] = build.recall(levels, [*levels.args[:2], zero], dtype="int8")
        return build.recall(call, [signed[levels], args[1], zero])

    return graph.rebuild(rule)
