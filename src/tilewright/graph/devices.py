"""Where a value lives: a device and a memory scope, either of which may be left open."""

from dataclasses import dataclass
from typing import Any

from tilewright.errors import Error
from tilewright.runtime.devices import Device, device


@dataclass(frozen=True)
class VirtualDevice:
    device: Device | None = None
    target: Any = None
    memory_scope: str = ""

    @property
    def device_type_int(self) -> int:
        return -1 if self.device is None else self.device.device_type

    @property
    def virtual_device_id(self) -> int:
        return -1 if self.device is None else self.device.device_id

    def or_else(self, default: "VirtualDevice") -> "VirtualDevice":
        is_same_device = self.device in (None, default.device)
        target = self.target or (default.target if is_same_device else None)
        scope = self.memory_scope or default.memory_scope
        return VirtualDevice(self.device or default.device, target, scope)

    def conflicts_with(self, other: "VirtualDevice") -> bool:
        pairs = (self.device, other.device), (self.memory_scope, other.memory_scope)
        return any(first and second and first != second for first, second in pairs)

    def __repr__(self) -> str:
        parts = [
            f"device_type={self.device_type_int}",
            f"virtual_device_id={self.virtual_device_id}",
        ]
        parts = parts if self.device else []
        parts += [f"memory_scope={self.memory_scope!r}"] if self.memory_scope else []
        return f"VirtualDevice({', '.join(parts)})"


def as_virtual_device(value: Any) -> VirtualDevice:
    if isinstance(value, VirtualDevice):
        return value
    if not isinstance(value, Device | str):
        raise Error(f"{value!r} is not a device")
    return VirtualDevice(value if isinstance(value, Device) else device(value))


def is_texture_scope(place: Any) -> bool:
    return isinstance(place, VirtualDevice) and place.memory_scope.startswith("global.texture")


HOST = VirtualDevice(device("cpu"))
