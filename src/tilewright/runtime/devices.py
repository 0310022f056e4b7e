"""The devices that arrays live on and kernels run on."""

import os
import threading
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tilewright.errors import Error

if TYPE_CHECKING:
    from tilewright.runtime.gpu.driver import Driver

# DLPack's numbers.
DEVICE_TYPES = {"cpu": 1, "cuda": 2, "opencl": 4, "vulkan": 7, "metal": 8, "rocm": 10}
_ALIASES = {"llvm": "cpu", "c": "cpu", "gpu": "cuda", "nvptx": "cuda", "cl": "opencl"}
_ALIASES |= {"tensorrt": "cuda", "onnxruntime": "cpu"}


@dataclass(frozen=True)
class Device:
    device_type: int
    device_id: int = 0

    kDLCPU, kDLCUDA, kDLOpenCL = 1, 2, 4

    @property
    def kind(self) -> str:
        names = {number: name for name, number in DEVICE_TYPES.items()}
        return names.get(self.device_type, str(self.device_type))

    @property
    def is_cpu(self) -> bool:
        return self.device_type == self.kDLCPU

    @property
    def exist(self) -> bool:
        try:
            self.require()
        except Error:
            return False
        return True

    def require(self) -> None:
        if not self.is_cpu:
            driver_for(self)

    def allocate(self, shape: tuple[int, ...], dtype: str) -> Any:
        """An unset array, on a device that is not this machine's CPU."""
        from tilewright.runtime.gpu.arrays import DeviceArray

        return DeviceArray.unset(shape, dtype, self)

    def sync(self) -> None:
        """Every call and copy is over when it returns."""
        self.require()

    def __repr__(self) -> str:
        return f"{self.kind}({self.device_id})"


def device(dev_type: Any, dev_id: int = 0) -> Device:
    """Takes DLPack's number, a device's name, or a target."""
    if isinstance(dev_type, Device | int):
        return dev_type if isinstance(dev_type, Device) else Device(dev_type, dev_id)
    name = "".join(str(dev_type).split()[:1])
    name = "cuda" if name.startswith("nvidia/") else _ALIASES.get(name, name)
    if name not in DEVICE_TYPES:
        raise Error(f"unknown device {dev_type!r}; the devices are {list(DEVICE_TYPES)}")
    return Device(DEVICE_TYPES[name], dev_id)


CPU = device("cpu")

_drivers: dict[Device, "Driver"] = {}
_lock = threading.Lock()


def driver_for(gpu: Device) -> "Driver":
    """Opens it on first use, or says why it cannot be used."""
    if (driver := _drivers.get(gpu)) is None:
        with _lock:
            try:
                driver = _drivers[gpu] = _drivers.get(gpu) or _open(gpu)
            except Error as error:
                raise Error(f"cannot use the device {gpu}: {error}") from None
    if driver.process != os.getpid():
        raise Error(f"{gpu} was opened before this process was forked; start it with 'spawn'")
    return driver


def _open(gpu: Device) -> "Driver":
    if gpu.kind == "cuda":
        from tilewright.runtime.gpu.cuda import CudaDriver

        return CudaDriver(gpu)
    if gpu.kind == "opencl":
        from tilewright.runtime.gpu.opencl import OpenClDriver

        return OpenClDriver(gpu)
    raise Error("Tilewright runs on cpu, cuda and opencl")
