"""Describes a fused function in the JSON of TVM's graph executor."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from tilewright.graph import ir
from tilewright.graph.devices import VirtualDevice
from tilewright.graph.ir import Node
from tilewright.graph.passes.expand import kernel_name
from tilewright.graph.passes.storage_ids import in_execution_order, is_alias, plan_storage
from tilewright.graph.structure import structural_hash
from tilewright.graph.types import tensor_types


class KernelNames:
    """Equal functions share a name. Different ones with the same operators get numbers."""

    def __init__(self) -> None:
        self._numbers: dict[str, dict[object, int]] = {}

    def name(self, stem: str, identity: object) -> str:
        known = self._numbers.setdefault(stem, {})
        number = known.setdefault(identity, len(known))
        return f"{stem}_{number}" if number else stem


def graph_json(
    function: ir.Function, constants: Mapping[Node, str], place_of: Callable[[Node], VirtualDevice]
) -> str:
    plan, names = plan_storage(function).expr_to_storage_info, KernelNames()
    nodes: list[dict[str, Any]] = []
    entries: dict[Node, list[list[int]]] = {}
    rows, shapes, dtypes, ids, places = [0], [], [], [], list[VirtualDevice]()
    for node in in_execution_order(function):
        inputs = [entry for arg in node.args for entry in entries[arg]]
        types = tensor_types(node.checked_type)
        if isinstance(node, ir.Tuple | ir.TupleGetItem):
            entries[node] = inputs[node.tensors] if isinstance(node, ir.TupleGetItem) else inputs
            continue
        entries[node] = [[len(nodes), output, 0] for output in range(len(types))]
        if isinstance(node, ir.Var | ir.Constant):
            name = node.name if isinstance(node, ir.Var) else constants[node]
            nodes.append({"op": "null", "name": name, "inputs": []})
        else:
            callee = node.op if isinstance(node, ir.Call) else None
            name = getattr(callee, "name", "if")
            if isinstance(callee, ir.Function):
                name = names.name(kernel_name(callee), structural_hash(callee))
            attrs = {"func_name": "__nop" if is_alias(node) else name, "flatten_data": "0"}
            attrs |= {"num_inputs": str(len(inputs)), "num_outputs": str(len(types))}
            nodes.append({"op": "tvm_op", "name": name, "attrs": attrs, "inputs": inputs})
        rows.append(rows[-1] + len(types))
        shapes += [[size if isinstance(size, int) else -1 for size in type.shape] for type in types]
        dtypes += [type.dtype for type in types]
        ids += plan[node].storage_ids
        places += [place_of(node)] * len(types)
    scopes = [place.memory_scope for place in places]
    return json.dumps(
        {
            "nodes": nodes,
            "arg_nodes": [number for number, node in enumerate(nodes) if node["op"] == "null"],
            "heads": entries[function.body],
            "node_row_ptr": rows,
            "attrs": {
                "shape": ["list_shape", shapes],
                "dltype": ["list_str", dtypes],
                "storage_id": ["list_int", ids],
                "device_index": ["list_int", [place.device_type_int for place in places]],
                **({"storage_scope": ["list_str", scopes]} if any(scopes) else {}),
            },
        }
    )
