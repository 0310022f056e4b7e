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

PASSES = (
    fold_scales,
    recognise_activations,
    choose_layouts,
    recognise_attention,
    merge_sibling_products,
    merge_common_subexpressions,
    with_own_outputs,
    join_in_place,
)


def optimize(graph: Graph) -> Graph:
    for graph_pass in PASSES:
        graph = graph_pass(graph)
    return graph
