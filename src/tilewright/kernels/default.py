"""The default schedules, for whichever kind of processor a target is."""

from collections.abc import Sequence

from tilewright.kernels.cpu import default as cpu
from tilewright.kernels.gpu import default as gpu
from tilewright.kernels.layers import Layer
from tilewright.loop.stmt import Function
from tilewright.schedule import Schedule
from tilewright.target import Target


def default_schedule(function: Function, target: Target) -> Schedule:
    return (gpu if target.gpu else cpu).default_schedule(function, target)  # type: ignore[no-any-return]


def draft(function: Function, target: Target) -> tuple[Schedule, list[Layer]]:
    return (gpu if target.gpu else cpu).draft(function, target)  # type: ignore[no-any-return]


def finish(schedule: Schedule, layers: Sequence[Layer], target: Target) -> Schedule:
    return (gpu if target.gpu else cpu).finish(schedule, layers, target)  # type: ignore[no-any-return]
