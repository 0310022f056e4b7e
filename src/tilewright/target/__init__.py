"""What the compiler knows about processors."""

from tilewright.target.cpu import INSTRUCTION_SETS, PRECISIONS, InstructionSet, Target, parse_target

__all__ = ["INSTRUCTION_SETS", "PRECISIONS", "InstructionSet", "Target", "parse_target"]
