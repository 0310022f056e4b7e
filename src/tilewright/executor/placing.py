"""Decides which of a build's targets runs each kernel."""

from collections.abc import Mapping, Sequence

from tilewright.errors import Error
from tilewright.graph import ir, walk
from tilewright.graph.devices import VirtualDevice
from tilewright.runtime.devices import CPU, Device
from tilewright.target import Target, parse_target


def is_annotated(function: ir.Function) -> bool:
    for node in walk.all_nodes(function):
        attrs = node.attrs.values() if isinstance(node, ir.Call | ir.Function) else ()
        if getattr(node, "virtual_device_", None) or any(
            isinstance(x, Device | VirtualDevice) for x in attrs
        ):
            return True
    return False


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
