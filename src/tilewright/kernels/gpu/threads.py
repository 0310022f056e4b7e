"""Ways to share work among threads, and to join what they find."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, reduce

from tilewright import arith
from tilewright.arith import Index
from tilewright.kernels.inlining import MOST_FLOAT32_TERMS
from tilewright.loop import expr as ex
from tilewright.loop.builder import Builder
from tilewright.loop.expr import Buffer, Expr
from tilewright.loop.stmt import WARP, Shuffle
from tilewright.loop.tensor import Combiner, identity
from tilewright.schedule.tree import need

THREADS = 128
_MOST_UNROLLED_STEPS, _MOST_PEERS = 8, 16


@contextmanager
def items(
    b: Builder, shape: Sequence[Index], threads: int = THREADS
) -> Iterator[tuple[Index, ...]]:
    """A thread for each point of `shape`."""
    count = arith.product(shape)
    with b.tasks([arith.ceildiv(count, threads)]) as (block,), b.threads(threads) as thread:
        with b.when(ex.below(block * threads + thread, count)):
            yield arith.unravel(block * threads + thread, shape)


@dataclass(frozen=True)
class Teams:
    """The threads of a block, in teams of `span` that each make one result.

    A team's members are neighbours, unless the teams are `interleaved`.
    """

    threads: int
    span: int
    shuffles: bool
    interleaved: bool = False

    def __post_init__(self) -> None:
        is_even = self.threads.bit_count() == self.span.bit_count() == 1
        need(is_even and self.span <= self.threads >= WARP, "threads must come in powers of two")

    @property
    def count(self) -> int:
        return self.threads // self.span

    def place(self, thread: Index) -> tuple[Index, Index]:
        """A thread's team, and its number in that."""
        if self.interleaved:
            return thread % self.count, thread // self.count
        return thread // self.span, thread % self.span

    @contextmanager
    def over(
        self, b: Builder, shape: Sequence[Index]
    ) -> Iterator[tuple[tuple[Index, ...], Index, Expr]]:
        """Yields a team's point of `shape`, the thread, and whether that point is the team's own.

        Spare teams repeat the last point, so that every thread takes the same steps.
        """
        total = arith.product(shape)
        with b.tasks([arith.ceildiv(total, self.count)]) as (block,):
            with b.threads(self.threads) as thread:
                number = block * self.count + self.place(thread)[0]
                point = arith.unravel(arith.minimum(number, arith.maximum(total - 1, 0)), shape)
                yield point, thread, ex.below(number, total)

    def join(
        self, b: Builder, thread: Index, combiner: Combiner, values: Sequence[Expr]
    ) -> list[Expr]:
        """Gives every member the combination of each of its team's `values`.

        In a loop, a barrier must part it from its next turn.
        """
        totals, combine = [b.variable("joined", x) for x in values], partial(ex.apply, combiner)
        step, left = self.count if self.interleaved else 1, self.span
        while self.shuffles and left > 1 and step < WARP:
            for total in totals:
                other = b.allocate("other", [], total.dtype, "register")
                b.add(Shuffle(other, total, step))
                b.assign(total, combine(total, other[()]))
            step, left = step * 2, left // 2
        while left > 1:
            peers = min(left, _MOST_PEERS)
            board = b.allocate("board", [len(totals), self.threads], totals[0].dtype, "shared")
            for k, total in enumerate(totals):
                b.store(board, [k, thread], total)
            b.barrier()
            first = thread // (step * peers) * (step * peers) + thread % step
            for k, total in enumerate(totals):
                b.assign(total, reduce(combine, [board[k, first + n * step] for n in range(peers)]))
            step, left = step * peers, left // peers
        return totals


def short_or_serial(b: Builder, steps: Index) -> Iterator[Index]:
    is_short = isinstance(steps, int) and steps <= _MOST_UNROLLED_STEPS
    with b.loop("step", steps, "unrolled" if is_short else "serial") as step:
        yield step


def fold(
    b: Builder,
    combiner: Combiner,
    dtype: str,
    count: int,
    steps: Index,
    add: Callable[[Buffer, Index], None],
) -> Buffer:
    """Gives `count` registers, into which `add(registers, step)` has put every step.

    A long sum is kept in parts, which drift less.
    """

    def started() -> Buffer:
        totals = b.register("total", count, dtype)
        with b.unrolled("k", count) as k:
            b.store(totals, [k], identity(combiner, dtype))
        return totals

    totals = started()
    if (combiner, dtype) != ("add", "float32") or arith.bounds(steps)[1] <= MOST_FLOAT32_TERMS:
        for step in short_or_serial(b, steps):
            add(totals, step)
        return totals
    with b.loop("part", arith.ceildiv(steps, MOST_FLOAT32_TERMS)) as part:
        own, first = started(), part * MOST_FLOAT32_TERMS
        with b.loop("step", arith.minimum(steps - first, MOST_FLOAT32_TERMS)) as step:
            add(own, first + step)
        with b.unrolled("k", count) as k:
            b.store(totals, [k], totals[k] + own[k])
    return totals
