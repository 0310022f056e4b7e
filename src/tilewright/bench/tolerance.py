"""How far an answer may be from another engine's."""

from pathlib import Path

import onnx

from tilewright import pipeline
from tilewright.bench.peers import Feed
from tilewright.bench.timing import TOLERANCE, relative_error

FAST_TOLERANCE = 2e-3
_PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


def allowed_error(precision: str, error: float, source: Path, feed: Feed) -> float:
    """Some models magnify any rounding. "fast" may then match the error of float16 operands."""
    if precision != "fast":
        return TOLERANCE
    if error <= FAST_TOLERANCE:
        return FAST_TOLERANCE
    return max(FAST_TOLERANCE, float16_operand_error(source, feed))


def float16_operand_error(source: Path, feed: Feed) -> float:
    """The error of rounding every product's operands to float16, and nothing else."""
    model = onnx.load(source)
    nodes = []
    for number, node in enumerate(model.graph.node):
        for position, name in enumerate(node.input[:2] if node.op_type in _PRODUCTS else ()):
            short, rounded = (f"{name}:{stage}:{number}:{position}" for stage in ("short", "back"))
            nodes.append(
                onnx.helper.make_node("Cast", [name], [short], to=onnx.TensorProto.FLOAT16)
            )
            nodes.append(
                onnx.helper.make_node("Cast", [short], [rounded], to=onnx.TensorProto.FLOAT)
            )
            node.input[position] = rounded
        nodes.append(node)
    graph = model.graph
    graph.CopyFrom(
        onnx.helper.make_graph(nodes, graph.name, graph.input, graph.output, graph.initializer)
    )
    results = (list(pipeline.compile(each).run(feed).values()) for each in (model, source))
    return relative_error(*results)
