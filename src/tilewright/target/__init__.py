"""What the compiler knows about processors."""

from tilewright.target.cpu import INSTRUCTION_SETS, InstructionSet
from tilewright.target.gpu import Gpu
from tilewright.target.targets import PRECISIONS, Target, parse_target, parse_variants

__all__ = [
    "INSTRUCTION_SETS",
    "PRECISIONS",
    "Gpu",
    "InstructionSet",
    "Target",
    "parse_target",
    "parse_variants",
]
