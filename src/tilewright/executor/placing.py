"""Decides which of a build's targets runs each kernel."""

from collections.abc import Mapping, Sequence
from typing import Any

from tilewright.errors import Error
from tilewright.graph import ir, walk
from tilewright.graph.devices import VirtualDevice, as_virtual_device
from tilewright.graph.module import as_module
from tilewright.runtime.devices import CPU
from tilewright.target import Target, parse_target

_DEVICE_ATTRIBUTES = ("device", "src_device", "dst_device")


def needs_placing(mod: Any, targets: Sequence[Target]) -> bool:
    """Whether it says where any value lives, and a GPU is involved."""
    marks = list[Any]()
    for function in as_module(mod).graphs().values():
        for node in walk.all_nodes(function):
            attrs = node.attrs.items() if isinstance(node, ir.Call) else ()
            marks += [value for name, value in attrs if name in _DEVICE_ATTRIBUTES]
            marks += filter(None, [getattr(node, "virtual_device_", None)])
    devices = [as_virtual_device(x).device or CPU for x in marks] + [x.device for x in targets]
    return bool(marks) and not all(device.is_cpu for device in devices)


def targets_for(
    places: Mapping[ir.Call, VirtualDevice], targets: Sequence[Target]
) -> dict[ir.Call, Target]:
    """For the calls that are not the first target's. The host need not be listed."""
    by_kind = {target.device.kind: target for target in reversed(targets)}
    kinds = {call: (place.device or targets[0].device).kind for call, place in places.items()}
    if CPU.kind in kinds.values() and CPU.kind not in by_kind:
        by_kind[CPU.kind] = parse_target("cpu", targets[0].threads, targets[0].precision)
    if missing := set(kinds.values()) - by_kind.keys():
        raise Error(f"a value is placed on {min(missing)}; add that to the list of targets")
    return {call: by_kind[kind] for call, kind in kinds.items() if by_kind[kind] is not targets[0]}
