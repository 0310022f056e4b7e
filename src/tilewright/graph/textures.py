"""Results of sealed kernels that OpenCL keeps in images. Only such kernels read them."""

from collections.abc import Sequence

from tilewright import arith
from tilewright.graph.dataflow import credit
from tilewright.graph.ir import Call, Node
from tilewright.graph.kernel import call_sealed
from tilewright.loop.expr import Buffer
from tilewright.loop.stmt import Function, function_of
from tilewright.loop.tensor import Tensor, compute

# Every device with images has at least this.
_MOST_PIXELS_ON_A_SIDE = 8192


def image_size(tensor: Buffer | Node) -> tuple[int, int]:
    """Its width and height."""
    return arith.estimate(tensor.shape[-2]), arith.estimate(arith.product(tensor.shape[:-2]))


def is_texture(node: object) -> bool:
    if not isinstance(node, Call) or not isinstance(
        kernel := getattr(node.op, "whole", None), Function
    ):
        return False
    return bool(kernel.outputs[node.op.position].scope == "texture")


def _copy(source: Buffer) -> Tensor:
    return compute("copy", source.shape, lambda *i: source[i])


def _as_texture(tensor: Tensor) -> Tensor:
    """A pixel is written whole, which only a plain copy is sure to do."""
    is_pixels = tensor.dtype == "float32" and len(tensor.shape) > 1 and tensor.shape[-1] == 4
    is_fixed = is_pixels and all(isinstance(size, int) for size in tensor.shape)
    if not (is_fixed and all(0 < side <= _MOST_PIXELS_ON_A_SIDE for side in image_size(tensor))):
        return tensor
    texture = _copy(tensor)
    texture.scope = "texture"
    return texture


def with_textures(kernel: Function, args: Sequence[Node], writes_them: bool) -> Function:
    """For a new, unscheduled kernel. A result that no image can hold stays in a buffer."""
    for buffer, arg in zip(kernel.inputs, args, strict=True):
        buffer.scope = "texture" if is_texture(arg) else buffer.scope
    if not writes_them:
        return kernel
    outputs = [_as_texture(x) for x in kernel.outputs if isinstance(x, Tensor)]
    return function_of(kernel.name, kernel.inputs, outputs, kernel.constants)


def in_buffer(node: Node) -> Node:
    if not is_texture(node):
        return node
    source = Buffer("texture", node.shape, node.dtype, "texture")
    results = call_sealed(function_of("read_texture", [source], [_copy(source)]), [node])
    credit(results, "read_texture")
    return results[0]
