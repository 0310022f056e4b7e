"""The section after `#[metadata]`: JSON that holds what `meta[KIND][N]` refers to."""

import base64
import json
from typing import Any

from tilewright.errors import Error
from tilewright.graph.devices import VirtualDevice
from tilewright.graph.ir import Constant
from tilewright.runtime import params
from tilewright.runtime.devices import Device

CONSTANTS, DEVICES = "relay.Constant", "VirtualDevice"

Tables = dict[str, list[Any]]


def write_metadata(tables: Tables) -> str:
    nodes: list[dict[str, Any]] = [{"type_key": ""}, {"type_key": "Map", "keys": [], "data": []}]
    arrays: list[str] = []
    for kind, items in tables.items():
        nodes[1]["keys"].append(kind)
        nodes[1]["data"].append(len(nodes))
        first = len(nodes) + 1
        nodes.append({"type_key": "Array", "data": list(range(first, first + len(items)))})
        for item in items:
            if kind == CONSTANTS:
                attrs = {"data": str(len(arrays))}
                arrays.append(base64.b64encode(params.array_bytes(item.array)).decode())
            else:
                attrs = {name: str(getattr(item, name)) for name in _DEVICE_FIELDS}
            nodes.append({"type_key": kind, "attrs": attrs})
    return json.dumps({"root": 1, "nodes": nodes, "b64ndarrays": arrays})


_DEVICE_FIELDS = ("device_type_int", "virtual_device_id", "memory_scope")


def read_metadata(text: str) -> Tables:
    def item(node: dict[str, Any]) -> Any:
        attrs = node["attrs"]
        if node["type_key"] == CONSTANTS:
            data = base64.b64decode(document["b64ndarrays"][int(attrs["data"])])
            return Constant(params.Reader(data).array())
        kind, number, scope = (attrs[name] for name in _DEVICE_FIELDS)
        # A number refers to a node that holds the string.
        scope = nodes[int(scope)].get("repr_str", "") if scope.isdecimal() else scope
        return VirtualDevice(Device(int(kind), int(number)) if int(kind) > 0 else None, None, scope)

    try:
        document = json.loads(text)
        nodes = document["nodes"]
        root = nodes[document["root"]]
        return {
            kind: [item(nodes[member]) for member in nodes[table]["data"]]
            for kind, table in zip(root.get("keys", ()), root.get("data", ()), strict=True)
            if kind in (CONSTANTS, DEVICES)
        }
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise Error(f"the metadata is damaged ({error})") from None
