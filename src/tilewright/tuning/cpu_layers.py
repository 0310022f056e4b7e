"""What may be decided about each kind of layer on a CPU, and what the cost model expects."""

from dataclasses import asdict, replace

from tilewright import arith
from tilewright.kernels.access import is_contiguous, moving
from tilewright.kernels.cpu import cycles, tiling
from tilewright.kernels.cpu.blocked import Blocking
from tilewright.kernels.cpu.contraction import Tiling
from tilewright.kernels.cpu.loop_tiles import LOOPS, packable
from tilewright.kernels.cpu.product import product_for
from tilewright.kernels.cpu.winograd import Patching
from tilewright.kernels.layers import Layer
from tilewright.loop.rewrite import loads
from tilewright.schedule.template import Hooks, Site
from tilewright.target import Target
from tilewright.tuning.spaces import Candidate, Decisions, Space

_PLANS = {name: kind for kind, name in tiling.TEMPLATES.items()}
_MOST_TILES = 14


class LayerSpace(Space):
    """The space of a layer whose parameters are simply its knobs."""

    def __init__(self, layer: Layer, site: Site, target: Target) -> None:
        super().__init__(layer, site, target)
        if layer.template == "attention":
            self.knobs = {"queries": [1, 2, 3, 4, 6, 8, 12, 16], "keys": [32, 48, 64, 96, 128, 256]}
            for stage in ("score", "mix"):
                self.knobs |= {f"{stage}_rows": [4, 5, 6, 8, 12], f"{stage}_vectors": [1, 2, 3, 4]}
        elif layer.template == "reduce_tiles":
            self.knobs = {"rows": [1, 2, 4, 5, 6, 7, 8, 10, 14, 19], "vectors": [1, 2, 3, 4, 8]}
            self.knobs["column_blocks"] = [1, 2, 4, 8, 16]

    def candidate(self, decisions: Decisions) -> Candidate | None:
        values = self.layer.parameters | dict(decisions)
        for rows in (name for name in values if name.endswith("rows")):
            vectors = rows.replace("rows", "vectors")
            # The default's tile counts its registers more closely, and always stands.
            is_changed = rows in decisions or vectors in decisions
            if is_changed and (values[rows] + 1) * values[vectors] >= self.target.isa.registers:
                return None
        # With no model of these, each departure from the default is expected to cost a little.
        time = self.terms / self.target.lanes() / self.target.threads * 1.03 ** len(decisions)
        return Candidate(replace(self.layer, parameters=values), time, values)


class ProductSpace(LayerSpace):
    def __init__(self, layer: Layer, site: Site, target: Target) -> None:
        super().__init__(layer, site, target)
        options = tiling.algorithms(site, product_for(Hooks(site.blocks), target), target)
        self._options = {f"{p.method} {side}": (p, side) for p, side in options}
        self._is_packed = options[0][0].is_right_constant
        self._default = _PLANS[layer.template](**layer.parameters)
        self._usual = f"{layer.parameters.get('method', 'plain')} {layer.parameters.get('side', 0)}"
        self._shapes = {
            name: tiling.tile_shapes(p, target)[1] for name, (p, _) in self._options.items()
        }
        tiles = {shape for shapes in self._shapes.values() for shape in shapes[:_MOST_TILES]}
        counts = sorted({1, *(target.threads * n for n in (1, 2, 3, 4, 8, 16, 32, 128))})
        self.knobs = {"algorithm": list(self._options), "tile": sorted(map(list, tiles))}
        self.knobs |= {"blocks": counts, "runs": counts, "chunk": [0.25, 0.5, 2, 4]}
        self.knobs |= {"rows_outer": [False, True], "unroll": [1, 2, 4]}
        self.knobs["prefetch" if self._is_packed else "copy_right"] = [False, True]

    @property
    def key(self) -> str:
        return f"{super().key} packed={self._is_packed}"

    def candidate(self, decisions: Decisions) -> Candidate | None:
        name = decisions.get("algorithm", self._usual)
        p, side = self._options[name]
        base = self._default if name == self._usual else tiling.best_plan(p, side, self.target)[1]
        rows, vectors = decisions.get("tile", (base.rows, base.vectors))
        if "tile" in decisions and (rows, vectors) not in self._shapes[name]:
            return None
        blocks = decisions.get("blocks", -(-p.rows // (base.rows * base.tiles)))
        runs = decisions.get("runs", -(-p.columns // (base.lanes * base.vectors * base.panels)))
        tiles, panels = (
            -(-p.rows // (rows * blocks)),
            -(-p.columns // (base.lanes * vectors * runs)),
        )
        plan = base
        if decisions.keys() & {"tile", "blocks", "runs"}:
            plan = replace(base, rows=rows, vectors=vectors, tiles=tiles, panels=panels)
        if isinstance(plan, Patching):
            time = cycles.patching_cycles(p, plan, self.target)
        else:
            plan = self._with_depth(p, plan, decisions)
            time = cycles.tiling_cycles(p, plan, self.target)
        values = asdict(plan)
        tasks = -(-p.rows // (plan.rows * plan.tiles)) * -(
            -p.columns // (plan.lanes * plan.vectors * plan.panels)
        )
        features = {name: value for name, value in values.items() if not isinstance(value, str)}
        features |= {"all_rows": p.rows, "columns": p.columns, "depth": p.depth, "taps": p.taps}
        features |= dict.fromkeys([p.method], 1) | {"tasks": tasks * p.batches}
        return Candidate(
            Layer(tiling.TEMPLATES[type(plan)], self.layer.blocks, values), time, features
        )

    def _with_depth(
        self, p: cycles.Problem, plan: Tiling | Blocking, decisions: Decisions
    ) -> Tiling | Blocking:
        switches = decisions.keys() & {"rows_outer", "prefetch", "copy_right"} & vars(plan).keys()
        plan = replace(plan, **{name: decisions[name] for name in switches})
        chunk = int(plan.chunk * decisions.get("chunk", 1))
        if isinstance(plan, Blocking):
            # A longer chunk of int16 would be less exact.
            is_even = 16 <= chunk <= p.depth * p.taps and (
                p.depth % chunk == 0 or chunk % p.depth == 0
            )
            is_exact = chunk <= plan.chunk or plan.method != "int16"
            return replace(plan, chunk=chunk) if is_even and is_exact else plan
        chunk = min(max(chunk, 8), p.depth) if p.has_fixed_depth else plan.chunk
        unroll = decisions.get("unroll", tiling.unrolling(p, chunk, plan.rows * plan.vectors))
        is_even = p.has_fixed_depth and chunk % unroll == 0 and p.depth % unroll == 0
        is_changed = decisions.keys() & {"chunk", "unroll", "tile"}
        return replace(plan, chunk=chunk, unroll=unroll if is_even else 1) if is_changed else plan


class LoopSpace(LayerSpace):
    """For a sum of products that no template knows. Any pair of its axes may span the tile."""

    def __init__(self, layer: Layer, site: Site, target: Target) -> None:
        super().__init__(layer, site, target)
        axes = [self.anchor.axes.index(axis) for axis in moving(self.anchor.axes)]
        self.knobs = {"axes": [[row, column] for row in axes for column in axes if row != column]}
        self.knobs |= {
            "rows": list(range(2, 15)),
            "vectors": [1, 2, 3, 4, 6],
            "unroll": [1, 2, 3, 4],
        }
        self.knobs |= {"packs": [False, True], "columns_outer": [False, True]}

    def candidate(self, decisions: Decisions) -> Candidate | None:
        target, block = self.target, self.anchor
        assert block.reduction is not None
        if "axes" not in decisions:
            usual = super().candidate({})
            return usual and replace(usual, cycles=4 * usual.cycles)
        values = {"rows": 4, "vectors": 2, "unroll": 1, "packs": True, "columns_outer": True}
        values |= decisions
        values["row_axis"], values["column_axis"] = decisions["axes"]
        row, column = (block.axes[axis] for axis in values.pop("axes"))  # type: ignore[attr-defined]
        rows, vectors, packed = values["rows"], values["vectors"], packable(block, column, row)
        if (rows + 1) * vectors >= target.isa.registers or (values["packs"] and not packed):
            return None
        if block.reduction.axes[-1].extent % values["unroll"] != 0:
            return None
        reads = 0
        for read in loads(block.value):
            is_whole = is_contiguous(read, column) or (values["packs"] and read.buffer in packed)
            count = (rows if row in read.leaves else 1) * (vectors if column in read.leaves else 1)
            reads += count * (1 if is_whole else target.lanes())
        step = max(rows * vectors / target.core.fmas_per_cycle, reads / 2, 4) + 0.06 * reads
        time = self.terms * step / (rows * vectors * target.lanes() * target.threads)
        # Read in place, a shared operand's rows lie far apart, and evict each other.
        time *= 1.5 if packed and not values["packs"] else 1
        for axis, size in ((row, rows), (column, vectors * target.lanes())):
            # The guard of a tail stands in the innermost loop.
            extent = arith.estimate(axis.extent)
            time *= (
                1 if axis.extent % size == 0 else 1.5 * -(-extent // size) * size / max(extent, 1)
            )
        return Candidate(Layer(LOOPS, self.layer.blocks, values), time, values)


def cpu_space(layer: Layer, site: Site, target: Target) -> Space:
    if layer.template in _PLANS:
        return ProductSpace(layer, site, target)
    block = site.blocks[0]
    is_sum = block.reduction and block.reduction.combiner == "add" and block.tag is None
    is_product = is_sum and len(block.reads) > 1 and block.buffer.dtype == "float32"
    kind = LoopSpace if is_product and len(moving(block.axes)) > 1 else LayerSpace
    return kind(layer, site, target)
