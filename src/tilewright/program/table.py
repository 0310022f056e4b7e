"""The table of steps as it is written, and the words of the frame that its operands add up."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from tilewright.arith import Index, Symbol
from tilewright.codegen.llvm.kernel import write_kernel
from tilewright.codegen.llvm.objects import ObjectCompiler
from tilewright.codegen.stage import Stage
from tilewright.loop import expr as ex
from tilewright.loop.expr import Buffer, Expr
from tilewright.loop.stmt import Function, If, Store
from tilewright.runtime.abi import Control, Frame, StepField
from tilewright.runtime.program import Size
from tilewright.target import InstructionSet


@dataclass(frozen=True)
class Place:
    """The word at position `base` of the frame, plus `offset`."""

    base: int
    offset: Index = 0


def address_of(word: int) -> Place:
    return Place(Frame.FRAME, 8 * word)


@dataclass(eq=False)
class Label:
    """A row to jump to."""

    position: int = 0


# Two positions in the frame, whose words are added to a number.
Operand = tuple[int, int, int | Label]


@dataclass(frozen=True)
class Row:
    """`entry` is a control step, or an object file's key and a symbol in it."""

    entry: Control | tuple[str, str]
    operands: Sequence[Operand] = ()
    tasks: Operand = (0, 0, 0)
    grain: int = 1
    flushes_denormals: bool = False


@dataclass(eq=False)
class _Sizing:
    """Values that one small kernel computes from the symbols, and their words."""

    words: dict[Expr, int] = field(default_factory=dict)


class Table:
    """Sizes that follow from the inputs are computed once for each shape, in a table of their own.

    Those that follow from data are computed where `after_new_sizes` was last called.
    """

    def __init__(self, tensors: int, symbols: Sequence[Symbol]) -> None:
        self.frame_words = Frame.TENSORS + tensors
        self.symbol_words = {symbol: self.word() for symbol in symbols}
        self._early_symbols = frozenset(symbols)
        self._early = self._late = _Sizing()
        self._rows: list[Row | Label | _Sizing] = []
        self.heaps: list[int] = [Frame.SCRATCH_HEAP]
        self.failures: list[str] = []
        self.images: list[tuple[int, int, int]] = []

    def word(self, count: int = 1) -> int:
        self.frame_words += count
        return self.frame_words - count

    def heap(self) -> int:
        """The word of a block that `Control.GROW` allocates. The next word is its capacity."""
        self.heaps.append(self.word(2))
        return self.heaps[-1]

    def image(self, width: int, height: int) -> int:
        """The word of a texture, which each context allocates once."""
        self.images.append((self.word(), width, height))
        return self.images[-1][0]

    def is_early(self, leaves: Iterable[object]) -> bool:
        return self._early_symbols.issuperset(leaves)

    def after_new_sizes(self) -> None:
        """Call it after a control step, where no worker can be reading the frame."""
        self._late = _Sizing()
        self._rows.append(self._late)

    def word_of(self, value: Expr) -> int:
        words = (self._early if self.is_early(value.leaves) else self._late).words
        if value not in words:
            words[value] = self.word()
        return words[value]

    def size(self, index: Index) -> Size:
        if isinstance(index, int):
            return Frame.ZERO, int(index)
        is_symbol = isinstance(index, Symbol)
        return self.symbol_words[index] if is_symbol else self.word_of(ex.index_value(index)), 0  # type: ignore[index]

    def operand(self, value: Place | Index | Label | Operand) -> Operand:
        if isinstance(value, tuple | Label):
            return value if isinstance(value, tuple) else (Frame.ZERO, Frame.ZERO, value)
        place = value if isinstance(value, Place) else Place(Frame.ZERO, value)
        return (place.base, *self.size(place.offset))

    def control(self, step: Control, *operands: Place | Index | Label | Operand) -> None:
        self._rows.append(Row(step, list(map(self.operand, operands))))

    def set(self, word: int, value: Place | Index) -> None:
        self.control(Control.SET, address_of(word), value)

    def jump(self, label: Label, if_negative: Place | Index = -1) -> None:
        self.control(Control.JUMP_IF_NEGATIVE, if_negative, label)

    def mark(self, label: Label) -> None:
        self._rows.append(label)

    def fail(self, message: str, if_negative: Place) -> None:
        self.failures.append(message)
        self.control(Control.FAIL_IF_NEGATIVE, if_negative, len(self.failures))

    def launch(
        self, number: int, code: str, stage: Stage, places: Mapping[Buffer, Place], flushes: bool
    ) -> None:
        self._rows.append(self._kernel_row(number, code, stage, places, flushes))

    def _kernel_row(
        self,
        number: int,
        code: str,
        stage: Stage,
        places: Mapping[Buffer, Place],
        flushes: bool = False,
    ) -> Row:
        operands: list[Place | Index] = [
            number,
            *(places[buffer] for buffer in stage.buffers),
            *stage.sizes,
        ]
        tasks = self.operand(stage.tasks)
        return Row(
            (code, stage.entry), list(map(self.operand, operands)), tasks, stage.grain, flushes
        )

    def finish(self, compiler: ObjectCompiler, isa: InstructionSet) -> tuple[list[Row], int]:
        """Both tables, and the position of the second. Labels now have their positions in it."""
        setup = [*self._sizing_rows(self._early, compiler, isa), Row(Control.END)]
        main: list[Row] = []
        position = 0
        for item in (*self._rows, Row(Control.END)):
            if isinstance(item, Label):
                item.position = position
                continue
            for row in [item] if isinstance(item, Row) else self._sizing_rows(item, compiler, isa):
                main.append(row)
                position += _length(row)
        return setup + main, sum(map(_length, setup))

    def _sizing_rows(
        self, sizing: _Sizing, compiler: ObjectCompiler, isa: InstructionSet
    ) -> Iterator[Row]:
        frame = Buffer("frame", [self.frame_words], "int64")
        stores = tuple(Store(frame, (at,), ex.cast(x, "int64")) for x, at in sizing.words.items())
        text, stages = write_kernel(Function("sizes", (), (frame,), (If(ex.TRUE, stores),)), isa)
        for stage in stages:
            yield self._kernel_row(0, compiler.submit(text), stage, {frame: address_of(0)})


def _length(row: Row) -> int:
    return StepField.OPERANDS + 3 * len(row.operands)


def encode(rows: Sequence[Row], entries: Mapping[str, Mapping[str, int]]) -> list[int]:
    """The rows as `StepField` lays them out."""
    words: list[int] = []
    for row in rows:
        entry = row.entry if isinstance(row.entry, Control) else entries[row.entry[0]][row.entry[1]]
        words += [entry, row.grain, row.flushes_denormals, len(row.operands)]
        for first, second, number in (row.tasks, *row.operands):
            words += [first, second, number.position if isinstance(number, Label) else number]
    return words
