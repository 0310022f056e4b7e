"""Register tiles: a group of threads multiplies two shared tiles, by itself or on tensor cores."""

from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.arith import Index
from tilewright.kernels.gpu.formats import QUAD, Format
from tilewright.kernels.gpu.staging import Tile
from tilewright.loop import expr as ex
from tilewright.loop.builder import Builder
from tilewright.loop.expr import Buffer, Expr
from tilewright.loop.stmt import WARP, MatrixStep


@dataclass(frozen=True)
class Unit:
    """What one instruction covers: the threads that take part, and the words of a step."""

    threads: int
    rows: int
    columns: int
    words: int

    @property
    def sums(self) -> int:
        """In each thread."""
        return self.rows * self.columns // self.threads


UNITS = {False: Unit(1, 1, 1, QUAD), True: Unit(WARP, 16, 8, 4 * QUAD)}


@dataclass(frozen=True)
class Spread:
    """Each thread, or on tensor cores each warp, keeps `down` by `across` units of the result."""

    rows: int
    columns: int
    down: int
    across: int
    tensor_cores: bool

    @property
    def unit(self) -> Unit:
        return UNITS[self.tensor_cores]

    @property
    def grid(self) -> tuple[int, int]:
        unit = self.unit
        return self.rows // (self.down * unit.rows), self.columns // (self.across * unit.columns)

    @property
    def threads(self) -> int:
        return self.grid[0] * self.grid[1] * self.unit.threads

    @property
    def is_even(self) -> bool:
        return self.threads * self.down * self.across * self.unit.sums == self.rows * self.columns


class Sums:
    """The units of one thread lie a whole grid apart, so that neighbours read neighbouring rows."""

    def __init__(self, b: Builder, thread: Index, spread: Spread, form: Format) -> None:
        self._b, self._spread, self._form, unit = b, spread, form, spread.unit
        owner, lane = thread // unit.threads, thread % unit.threads
        self._group, self._member = lane // 4, lane % 4
        self._row = owner // spread.grid[1] * unit.rows + self._group
        self._column = owner % spread.grid[1] * unit.columns
        shape = [spread.down, spread.across, unit.sums]
        self._sums = b.allocate("sums", shape, form.total, "register")
        for _, _, total in self.each():
            b.assign(total, ex.const(0, form.total))

    def each(self, first: int = 0, count: int = 0) -> Iterator[tuple[Index, Index, Expr]]:
        """Yields a sum's row, column and register, in loops over `count` units down, or all."""
        b, s = self._b, self._spread
        with (
            b.unrolled("down", count or s.down) as down,
            b.unrolled("across", s.across) as across,
            b.unrolled("sum", s.unit.sums) as k,
        ):
            row = (first + down) * (s.rows // s.down) + self._row + k // 2 * 8
            column = across * (s.columns // s.across) + self._column + self._member * 2 + k % 2
            yield row, column, self._sums[first + down, across, k]

    def add_product(self, left: Tile, right: Tile, first: Index, words: int) -> None:
        b, s = self._b, self._spread
        with b.unrolled("step", words // s.unit.words) as step:
            word = first + step * s.unit.words + self._member * QUAD
            halves = 2 if s.tensor_cores else 1
            rows = self._fragments(left, s.down, halves, self._row, word)
            columns = self._fragments(right, s.across, 1, self._column + self._group, word)
            with (
                b.unrolled("word", QUAD // halves) as k,
                b.unrolled("down", s.down) as down,
                b.unrolled("across", s.across) as across,
            ):
                if not s.tensor_cores:
                    total = self._sums[down, across, 0]
                    b.assign(
                        total, self._form.added(total, rows[down, 0, k], columns[across, 0, k])
                    )
                    return
                # A thread's words stand in for those that the instruction expects it to hold. That
                # reorders the depth of both operands alike, so each needs only whole quads.
                held = tuple(rows[down, half, 2 * k + j] for j in (0, 1) for half in (0, 1))
                other = tuple(columns[across, 0, 2 * k + j] for j in (0, 1))
                b.add(MatrixStep(self._sums, (down, across), held, other, self._form.name))

    def _fragments(self, tile: Tile, count: int, halves: int, row: Index, word: Index) -> Buffer:
        b = self._b
        held = b.allocate("fragments", [count, halves, QUAD], "int32", "register")
        with b.unrolled("unit", count) as unit, b.unrolled("half", halves) as half:
            with b.lanes(QUAD) as lane:
                at = unit * (tile.rows // count) + half * 8 + row
                b.store(held, [unit, half, lane], tile.at(at, word + lane))
        return held
