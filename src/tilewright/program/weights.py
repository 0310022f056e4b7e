"""The block that holds every constant, in order of use, so that prefetching crosses kernels."""

from collections.abc import Mapping

from tilewright import arith
from tilewright.graph.ir import Constant, Node
from tilewright.graph.passes.memory import aligned
from tilewright.loop.evaluate import Array, evaluate_into
from tilewright.loop.expr import Buffer
from tilewright.loop.tensor import Tensor, sources
from tilewright.ops.operator import TensorType
from tilewright.program.table import Place
from tilewright.progress import Track
from tilewright.runtime import system
from tilewright.runtime.abi import Frame

# A constant, or a packing with the constant behind each of its sources.
Content = Constant | tuple[Tensor, tuple[Node, ...]]


class Weights:
    def __init__(self) -> None:
        self._starts: dict[Content, int] = {}
        self._nbytes = 0

    def plain(self, constant: Constant) -> Place:
        return self._place(constant)

    def packed(self, packing: Tensor, bound: Mapping[Buffer, Node]) -> Place:
        return self._place((packing, tuple(bound[source] for source in sources(packing))))

    def _place(self, content: Content) -> Place:
        if content not in self._starts:
            self._starts[content] = self._nbytes
            self._nbytes += arith.estimate(aligned(_type_of(content).nbytes))
        return Place(Frame.WEIGHTS, self._starts[content])

    def filled(self, track: Track) -> Array:
        block = system.allocate(self._nbytes)
        last: object = None
        known: dict[Buffer, Array] = {}
        for content, start in track(list(self._starts.items()), "Packing weights"):
            type = _type_of(content)
            out = block[start : start + arith.estimate(type.nbytes)]
            out = out.view(type.dtype).reshape([arith.estimate(size) for size in type.shape])
            if isinstance(content, Constant):
                out[...] = content.array
                continue
            arrays = {
                source: node.array.reshape([arith.estimate(size) for size in source.shape])
                for source, node in zip(sources(content[0]), content[1], strict=True)
                if isinstance(node, Constant)
            }
            # The packings of one layer come together, and share their early stages.
            if (bound := (tuple(arrays), content[1])) != last:
                last, known = bound, arrays
            evaluate_into(content[0], known, out)
        return block


def _type_of(content: Content) -> TensorType:
    return (
        content.type
        if isinstance(content, Constant)
        else TensorType(content[0].shape, content[0].dtype)
    )
