"""The text form of the loop IR, which reads like Python."""

from collections import Counter
from collections.abc import Iterator, Sequence

from tilewright.arith import Index
from tilewright.loop import expr as ex
from tilewright.loop.expr import Apply, Buffer, Checked, Const, Expr, IndexValue, Load, NonNegative
from tilewright.loop.layout import apply_layouts
from tilewright.loop.rewrite import walk
from tilewright.loop.stmt import (
    Allocate,
    Barrier,
    Block,
    Body,
    For,
    Function,
    If,
    MatrixStep,
    Prefetch,
    Shuffle,
    Store,
)

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
_INFIX |= {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}


def show_expr(root: Expr) -> str:
    """One line. Shared subexpressions get names, since writing them out can be exponential."""
    nodes = walk(root)
    uses = Counter(operand for node in nodes for operand in node.operands)
    text: dict[Expr, str] = {}
    named: list[str] = []
    for node in nodes:
        text[node] = _show_node(node, [text[operand] for operand in node.operands])
        if isinstance(node, Apply) and uses[node] > 1:
            named.append(f"t{len(named)} = {text[node]}")
            text[node] = f"t{len(named) - 1}"
    return text[root] + (f" where {', '.join(named)}" if named else "")


def _show_node(node: Expr, args: list[str]) -> str:
    match node:
        case Const():
            return str(node.value)
        case IndexValue():
            return f"({node.index})"
        case NonNegative():
            return f"({node.index} >= 0)"
        case Load():
            element = _element(node.buffer, node.indices)
            return element if node.guard is ex.TRUE else f"({element} if {args[0]} else 0)"
        case Checked():
            return f"checked({args[0]}, {node.extent})"
        case Apply() if node.op in _INFIX:
            return f"({args[0]} {_INFIX[node.op]} {args[1]})"
    assert isinstance(node, Apply)
    name = {"cast": node.dtype, "bitcast": f"bits_as_{node.dtype}"}.get(node.op, node.op)
    return f"{name}({', '.join(args)})"


def _element(buffer: Buffer, indices: Sequence[Index]) -> str:
    return f"{buffer.name}[{', '.join(map(str, indices))}]"


def show(function: Function) -> str:
    function = apply_layouts(function)
    inputs, outputs = (", ".join(map(repr, side)) for side in (function.inputs, function.outputs))
    packed = [f"constant {buffer}" for buffer in function.packed]
    lines = _indent([*packed, *_lines(function.body)])
    return "\n".join([f"def {function.name}({inputs}) -> ({outputs}):", *lines])


def _indent(lines: Sequence[str] | Iterator[str]) -> list[str]:
    return ["    " + line for line in lines]


def _lines(body: Body) -> Iterator[str]:
    for stmt in body:
        match stmt:
            case For():
                kind = stmt.thread or ("range" if stmt.kind == "serial" else stmt.kind)
                yield f"for {stmt.var.name} in {kind}({stmt.var.extent}):"
                yield from _indent(_lines(stmt.body))
            case If():
                yield f"if {stmt.condition}:"
                yield from _indent(_lines(stmt.body))
                if stmt.otherwise:
                    yield "else:"
                    yield from _indent(_lines(stmt.otherwise))
            case Store():
                yield f"{_element(stmt.buffer, stmt.indices)} = {stmt.value}"
            case Allocate():
                yield f"{stmt.buffer.scope} {stmt.buffer}"
            case Prefetch():
                yield f"prefetch({stmt.buffer.name} + {stmt.offset})"
            case Barrier():
                yield "barrier()"
            case Shuffle():
                yield f"{stmt.buffer.name}[] = shuffle({stmt.value}, {stmt.bits})"
            case MatrixStep():
                sums = _element(stmt.buffer, stmt.indices)
                yield f"{sums} += multiply_{stmt.operands}({stmt.left}, {stmt.right})"
            case Block():
                yield from _block_lines(stmt)


def _block_lines(block: Block) -> Iterator[str]:
    bound = ", ".join(f"{a.name}={b}" for a, b in zip(block.all_axes, block.bindings, strict=True))
    yield f"block {block.name}({bound})" + (
        ":" if block.guard is ex.TRUE else f" if {block.guard}:"
    )
    value = str(block.value)
    if reduction := block.reduction:
        where = "" if reduction.where is ex.TRUE else f" if {reduction.where}"
        axes = ", ".join(axis.name for axis in reduction.axes)
        value = f"reduce_{reduction.combiner}({value} for {axes}{where})"
        value += "" if block.starts_itself else ", from what it holds"
    yield f"    {_element(block.buffer, block.indices)} = {value}"
