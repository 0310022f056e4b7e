"""The loop IR's primitives as C expressions, with the meaning that they have on a CPU."""

import math

from tilewright.codegen import maths
from tilewright.codegen.gpu.dialects import Dialect
from tilewright.errors import Error
from tilewright.loop import expr as ex
from tilewright.loop import narrow, primitives
from tilewright.loop.expr import Apply, Const, Expr

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
_INFIX |= {"lt": "<", "le": "<=", "eq": "==", "ne": "!=", "shl": "<<", "shr": ">>"}
_FUNCTIONS = {"abs": "fabs", "round": "rint", "rem": "fmod"}
_FUNCTIONS |= {x: x for x in ("fma", "floor", "ceil", "sqrt", "exp2", *primitives.TRANSCENDENTAL)}
# Signed overflow is undefined in C, and wraps around in the loop IR.
_WRAPPING = ("add", "sub", "mul", "shl")


def c_type(dtype: str) -> str:
    """A narrow type is its bits, and a bool is a byte."""
    if dtype in ("float32", "float64"):
        return "float" if dtype == "float32" else "double"
    is_signed = dtype.startswith("int") and dtype not in primitives.WIDE
    return f"{'i' if is_signed else 'u'}{8 * primitives.itemsize(dtype)}"


def constant(node: Const) -> str:
    dtype, code = node.dtype, primitives.code_of(node.value)
    if dtype in ("float32", "float64") and math.isfinite(node.value):
        return f"({float(node.value).hex()}{'f' * (dtype == 'float32')})"
    if dtype in ("float32", "float64"):
        return _bitcast(f"{code:#x}u", f"uint{primitives.bits(dtype)}", dtype)
    is_small = dtype not in primitives.WIDE and abs(int(node.value)) < 2**31
    return f"({c_type(dtype)})({int(node.value) if is_small else f'{code:#x}u'})"


def expansion(node: Apply, dialect: Dialect) -> Expr | None:
    """The same in other primitives, if the dialect has nothing for it."""
    if _instruction(node) in dialect.instructions:
        return None
    op, first = node.op, node.operands[0]
    if op in primitives.DOTS:
        return maths.dot(op, *node.operands)
    if op == "word":
        return maths.word(*node.operands)
    if op in ("to_byte", "scale2"):
        return maths.INLINE[op](*node.operands)
    if op == "cast" and first.dtype in primitives.WIDE:
        return narrow.widen(first)
    if op == "cast" and node.dtype in primitives.WIDE:
        return narrow.narrow(first, node.dtype)
    if op == "cast" and node.dtype == "bool":
        return ex.apply("ne", first, 0)
    return None


def _instruction(node: Apply) -> str:
    if node.op != "cast":
        return node.op
    return f"to_{node.dtype}" if node.dtype in primitives.WIDE else f"from_{node.operands[0].dtype}"


def write_primitive(node: Apply, args: list[str], dialect: Dialect) -> str:
    """`args` may be repeated, so each must be a name or a number."""
    op, dtype, x, y = node.op, node.operands[-1].dtype, args[0], args[-1]
    if (name := _instruction(node)) in dialect.instructions:
        return f"{name}({', '.join(args)})"
    if op == "select":
        return "{} ? {} : {}".format(*args)
    if op in ("cast", "bitcast"):
        return (_cast if op == "cast" else _bitcast)(x, dtype, node.dtype)
    if op in ("max", "min"):
        may_be_nan = primitives.is_float(dtype) and not _is_number(node.operands[1])
        return f"{y} {'>' if op == 'max' else '<'} {x}{f' || {y} != {y}' * may_be_nan} ? {y} : {x}"
    if op == "not":
        return f"{'!' if dtype == 'bool' else '~'}{x}"
    if not primitives.is_float(dtype) and (text := _integer(op, dtype, x, y)):
        return text
    if op in _INFIX or op == "neg":
        return f"-{x}" if op == "neg" else f"{x} {_INFIX[op]} {y}"
    if op not in _FUNCTIONS:
        raise Error(f"this kind of GPU has no form of the primitive {op}")
    return f"{_FUNCTIONS[op]}({', '.join(args)})"


def _is_number(value: Expr) -> bool:
    return isinstance(value, Const) and not math.isnan(value.value)


def _integer(op: str, dtype: str, x: str, y: str) -> str | None:
    """Nothing traps: a zero divisor gives 0, and the least integer over -1 wraps around."""
    unsigned, is_signed = "u64" if dtype.endswith("64") else "u32", dtype.startswith("int")
    negated = f"({c_type(dtype)})(0 - ({unsigned}){x})"
    if op in _WRAPPING:
        return f"({unsigned}){x} {_INFIX[op]} ({unsigned}){y}"
    if op in ("neg", "abs"):
        return negated if op == "neg" else f"{x} < 0 ? {negated} : {x}" if is_signed else x
    if op == "div":
        return f"{y} == 0 ? 0 : {f'{y} == -1 ? {negated} : ' * is_signed}{x} / {y}"
    if op == "rem":
        return f"{y} == 0{f' || {y} == -1' * is_signed} ? 0 : {x} % {y}"
    return None


def _cast(x: str, source: str, dtype: str) -> str:
    """Floats saturate on their way to integers, and NaN becomes 0."""
    plain = f"({c_type(dtype)}){x}"
    if primitives.is_float(dtype) or not primitives.is_float(source):
        return plain
    text = f"{x} != {x} ? 0"
    for limit, passes in zip(primitives.limits(dtype), ("<=", ">="), strict=True):
        edge, result = (constant(ex.const(limit, each)) for each in (source, dtype))
        text += f" : {x} {passes} {edge} ? {result}"
    return f"{text} : {plain}"


def _bitcast(x: str, source: str, dtype: str) -> str:
    if source == dtype:
        return x
    if dtype in ("float32", "float64"):
        return f"as_{c_type(dtype)}((i{primitives.bits(dtype)}){x})"
    return {"float32": f"as_int({x})", "float64": f"as_long({x})"}.get(source, x)
