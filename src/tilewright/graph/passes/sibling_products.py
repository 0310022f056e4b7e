"""Merges linear layers that split one input into heads, such as those of queries, keys and values.

The input is then read and scaled once. Each user takes its slice of the result as it loads it.
"""

import itertools
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from tilewright.graph import build
from tilewright.graph.dataflow import Graph
from tilewright.graph.ir import Call, Constant, Node, is_call
from tilewright.ops.elementwise import add
from tilewright.ops.matmul import matmul
from tilewright.ops.movement import reshape

_MOST_SIBLINGS = 4


class _Layer(NamedTuple):
    result: Node
    data: Node
    weights: Constant
    transposed: bool
    bias: Constant | None


def merge_sibling_products(graph: Graph) -> Graph:
    uses = graph.use_counts()
    families: dict[object, list[_Layer]] = defaultdict(list)
    for call in graph.calls():
        if call.op is reshape and call.rank > call.args[0].rank and (x := _layer(call.args[0])):
            if uses[x.result] == 1 and uses[x.weights] == 1:
                if x.bias is None or all(uses[y] == 1 for y in x.result.args if y is not x.bias):
                    families[x.data, x.transposed].append(x)
    family_of = {
        layer.result: family
        for family in families.values()
        if 1 < len(family) <= _MOST_SIBLINGS
        for layer in family
    }
    new: dict[Node, Node] = {}
    slices: dict[Node, Node] = {}

    def rule(call: Call, args: list[Node]) -> Node:
        if call in family_of and call not in slices:
            data = family_of[call][0].data
            slices.update(_merged(new.get(data, data), family_of[call]))
        new[call] = slices.get(call) or build.recall(call, args)
        return new[call]

    return graph.rebuild(rule)


def _layer(result: Node) -> _Layer | None:
    product, bias = result, None
    if is_call(result, add):
        product, other = sorted(result.args, key=lambda x: isinstance(x, Constant))
        if not isinstance(other, Constant) or product.type != result.type:
            return None
        if other.shape[-1:] != result.shape[-1:] or other.array.size != result.shape[-1]:
            return None
        bias = other
    if not isinstance(product, Call) or product.op is not matmul:
        return None
    data, weights = product.args
    if not isinstance(weights, Constant) or weights.rank != 2:
        return None
    return _Layer(result, data, weights, product.attrs.get("transposed", False), bias)


def _merged(data: Node, family: list[_Layer]) -> dict[Node, Node]:
    transposed = family[0].transposed
    weights = np.concatenate([layer.weights.array for layer in family], 0 if transposed else 1)
    whole = build.call(matmul, data, Constant(weights), transposed=transposed)
    widths = [layer.weights.array.shape[0 if transposed else 1] for layer in family]
    if any(layer.bias for layer in family):
        biases = [
            layer.bias.array.ravel() if layer.bias else np.zeros(width, whole.dtype)
            for layer, width in zip(family, widths, strict=True)
        ]
        whole = build.call(add, whole, Constant(np.concatenate(biases)))
    starts = itertools.accumulate(widths, initial=0)
    return {
        layer.result: build.slice_axis(whole, whole.rank - 1, start, width)
        for layer, start, width in zip(family, starts, widths, strict=False)
    }
