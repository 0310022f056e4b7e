"""The passes that every graph of core operators goes through before it is fused."""

from tilewright.graph.dataflow import Graph
from tilewright.graph.passes.activations import recognise_activations
from tilewright.graph.passes.attention import recognise_attention
from tilewright.graph.passes.common_subexpressions import merge_common_subexpressions
from tilewright.graph.passes.fold_scales import fold_scales
from tilewright.graph.passes.joins import join_in_place
from tilewright.graph.passes.layout import choose_layouts
from tilewright.graph.passes.outputs import with_own_outputs
from tilewright.graph.passes.sibling_products import merge_sibling_products
from tilewright.ops.elementwise import sigmoid
from tilewright.ops.matmul import matmul
from tilewright.ops.movement import concatenate
from tilewright.ops.normalization import softmax

# Each pass, and the operator without which it has nothing to do.
PASSES = {
    fold_scales: None,
    recognise_activations: sigmoid,
    choose_layouts: None,
    recognise_attention: softmax,
    merge_sibling_products: matmul,
    merge_common_subexpressions: None,
    with_own_outputs: None,
    join_in_place: concatenate,
}


def optimize(graph: Graph) -> Graph:
    operators = {None, *(call.op for call in graph.calls())}
    for graph_pass, needed in PASSES.items():
        if needed in operators:
            graph = graph_pass(graph)
    return graph
