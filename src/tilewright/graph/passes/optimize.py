"""The passes that every graph of core operators goes through before it is fused."""

from tilewright import observing
from tilewright.graph.dataflow import Graph
from tilewright.graph.passes.activations import recognise_activations
from tilewright.graph.passes.attention import recognise_attention
from tilewright.graph.passes.common_subexpressions import merge_common_subexpressions
from tilewright.graph.passes.fold_scales import fold_scales
from tilewright.graph.passes.integer_products import use_integer_products
from tilewright.graph.passes.joins import join_in_place
from tilewright.graph.passes.layout import choose_layouts
from tilewright.graph.passes.outputs import with_own_outputs
from tilewright.graph.passes.rescaling import merge_rescaling
from tilewright.graph.passes.sibling_products import merge_sibling_products
from tilewright.ops.elementwise import sigmoid
from tilewright.ops.matmul import matmul
from tilewright.ops.movement import concatenate
from tilewright.ops.normalization import softmax
from tilewright.ops.quantized import centre, dequantize, dequantize_blocks

_QUANTIZED = {dequantize, dequantize_blocks, centre}
# Each pass, and the operators of which it needs one to have something to do.
PASSES = {
    use_integer_products: _QUANTIZED,
    merge_rescaling: _QUANTIZED,
    fold_scales: None,
    recognise_activations: {sigmoid},
    choose_layouts: None,
    recognise_attention: {softmax},
    merge_sibling_products: {matmul},
    merge_common_subexpressions: None,
    with_own_outputs: None,
    join_in_place: {concatenate},
}


def optimize(graph: Graph) -> Graph:
    operators = {call.op for call in graph.calls()}
    for graph_pass, needed in PASSES.items():
        if needed is None or needed & operators:
            graph = graph_pass(graph)
            observing.finished(graph_pass.__name__, graph)
    return graph
