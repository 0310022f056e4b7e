"""The methods of multiplying, by the names that templates take."""

from tilewright.kernels.cpu.int16 import Int16Multiplier
from tilewright.kernels.cpu.multiplier import Multiplier
from tilewright.kernels.cpu.paired import PairedMultiplier
from tilewright.schedule.tree import need

METHODS = {"plain": Multiplier, "paired": PairedMultiplier, "int16": Int16Multiplier}


def multiplier_for(method: str) -> type[Multiplier]:
    need(method in METHODS, f"there is no method {method!r}; they are {list(METHODS)}")
    return METHODS[method]
