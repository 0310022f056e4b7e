"""Where the channels of a convolution or matrix product lie, in its tensors and its weights."""

from tilewright.graph.ir import Call
from tilewright.ops.window import conv


def _is_channels_first(layer: Call) -> bool:
    return layer.op is conv and not layer.attrs["channels_last"]


def channel_axis(layer: Call) -> int:
    return 1 if _is_channels_first(layer) else layer.rank - 1


def channel_shape(layer: Call) -> tuple[int, ...]:
    """What to reshape a value for each channel to, so that it broadcasts against the tensors."""
    return -1, *[1] * (layer.rank - 1 - channel_axis(layer))


def weight_axes(layer: Call) -> tuple[int, int]:
    """Those of the outputs and of the inputs."""
    last = layer.args[1].rank - 1
    if _is_channels_first(layer):
        return 0, 1
    return (last - 1, last) if layer.attrs.get("transposed") else (last, last - 1)
