"""Converts lists of ONNX nodes: a model's, a function's, or those of a branch that is taken."""

import graphlib
from collections import ChainMap, Counter
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import onnx
from onnx import AttributeProto, FunctionProto, NodeProto

from tilewright.errors import Error
from tilewright.graph import regions
from tilewright.graph.ir import Constant, Node
from tilewright.graph.operators.custom import registered
from tilewright.importers.onnx import (  # noqa: F401  (they register)
    arithmetic,
    contrib,
    control,
    layers,
    limits,
    optimizers,
    positions,
    quantized,
    recurrent,
    resampling,
    selection,
    sequences,
    shapes,
    signal,
)
from tilewright.importers.onnx.node import CONVERTERS, Converter, OnnxNode
from tilewright.importers.onnx.precision import rounding_once
from tilewright.importers.onnx.structures import tensors_in
from tilewright.importers.onnx.tensors import TensorReader, type_proto

STANDARD_DOMAINS = ("", "ai.onnx")
PREVIEW_DOMAINS = ("ai.onnx.preview", "ai.onnx.preview.training")
OLDEST_OPSET = 7


@dataclass(frozen=True)
class Scope:
    """In a function, `attributes` are the caller's, and `absent` are the inputs it omitted."""

    values: MutableMapping[str, Node]
    opset: int
    attributes: Mapping[str, AttributeProto] = field(default_factory=dict)
    absent: frozenset[str] = frozenset({""})
    source: str | None = None
    depth: int = 0

    def look_up(self, name: str) -> Node:
        if name not in self.values:
            raise Error(f"the value {name!r} is never defined")
        return self.values[name]


class NodeConverter:
    """An operator without a converter is expanded: by the model's function, or the standard's."""

    def __init__(self, model: onnx.ModelProto, reader: TensorReader) -> None:
        self._functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self._reader, self._budget = reader, limits.ConstantBudget()
        limits.check_nodes(model.graph.node, self._functions)

    def refuse_unsupported(self, nodes: Sequence[NodeProto], opset: int) -> None:
        lacking, seen, pending = Counter[str](), set[object](), list(nodes)
        while pending:
            node = pending.pop()
            key = node.domain, node.op_type, node.overload
            if _users_converter(node):
                continue
            if key in self._functions:
                pending += [] if key in seen else self._functions[key].node
                seen.add(key)
                continue
            pending += [inner for proto in node.attribute for inner in proto.g.node]
            if _key(node) not in CONVERTERS and not has_function(_find_schema(node, opset)):
                lacking[_key(node)] += 1
        if lacking:
            listed = ", ".join(f"{name} (x{count})" for name, count in sorted(lacking.items()))
            raise Error(f"unsupported operators: {listed}")

    def convert(
        self, nodes: Sequence[NodeProto], wanted: Sequence[str], scope: Scope
    ) -> list[Node]:
        limits.check_nesting(scope.depth)
        used = {name for node in nodes for name in inputs_of(node)} | set(wanted)
        for node in in_order(nodes, scope.values if scope.depth == 0 else {}):
            source = scope.source or f"{node.op_type} node {node.name or ', '.join(node.output)!r}"
            try:
                results = self._convert_node(node, used, replace(scope, source=source))
                if missing := [x for x in node.output if x and x in used and x not in results]:
                    raise Error(f"its output {missing[0]!r} is not supported")
            except Error as error:
                if not scope.source:
                    error.args = (f"{source}: {error}",)
                raise
            scope.values.update(results)
            regions.record(tensors_in(results.values()), source)
        return list(map(scope.look_up, wanted))

    def _convert_node(self, node: NodeProto, used: set[str], scope: Scope) -> dict[str, Node]:
        inputs = [None if name in scope.absent else scope.look_up(name) for name in node.input]
        given = {
            proto.name: scope.attributes[proto.ref_attr_name] if proto.ref_attr_name else proto
            for proto in node.attribute
            if not proto.ref_attr_name or proto.ref_attr_name in scope.attributes
        }
        users = _users_converter(node)
        if not users and (
            function := self._functions.get((node.domain, node.op_type, node.overload))
        ):
            return self._expand(function, node, inputs, given, used, scope)
        self.refuse_unsupported([node] if scope.depth else [], scope.opset)
        # Other operators have no schemas, so their converters supply their own defaults.
        has_schema = onnx.defs.has(node.op_type, _domain(node)) and not users
        schema = _schema(node, scope.opset) if has_schema else None
        protos = _with_defaults(given, schema) if schema else given
        converter = users or CONVERTERS.get(_key(node))
        if converter is None:
            body = _standard_function(schema, node, inputs, protos, scope.opset)
            return self._expand(body, node, inputs, protos, used, scope)
        attrs = {name: self._value(proto, scope) for name, proto in protos.items()}
        seen = OnnxNode(node.op_type, scope.opset, inputs, attrs, len(node.output))
        results = converter(seen) if users else rounding_once(converter, seen)
        results = [results] if isinstance(results, Node) else list(results)
        self._budget.spend(results, inputs, self._reader.elements)
        return dict(zip(node.output, results, strict=False))

    def _value(self, proto: AttributeProto, scope: Scope) -> Any:
        """A graph becomes a function from the nodes of its inputs to those of its outputs."""
        value = onnx.helper.get_attribute_value(proto)
        if isinstance(value, onnx.GraphProto):
            return partial(self._subgraph, value, scope)
        if isinstance(value, onnx.TensorProto):
            return self._reader.read(value)
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def _expand(
        self,
        function: FunctionProto,
        node: NodeProto,
        inputs: Sequence[Node | None],
        given: Mapping[str, AttributeProto],
        used: set[str],
        scope: Scope,
    ) -> dict[str, Node]:
        values = {name: x for name, x in zip(function.input, inputs, strict=False) if x is not None}
        versions = (x.version for x in function.opset_import if x.domain in STANDARD_DOMAINS)
        attributes = {proto.name: proto for proto in function.attribute_proto} | dict(given)
        absent = frozenset({"", *function.input} - values.keys())
        inner = Scope(
            values, next(versions, scope.opset), attributes, absent, scope.source, scope.depth + 1
        )
        names = {
            x: y for x, y in zip(node.output, function.output, strict=False) if x and x in used
        }
        return dict(
            zip(names, self.convert(function.node, list(names.values()), inner), strict=True)
        )

    def _subgraph(self, graph: onnx.GraphProto, scope: Scope, *args: Node) -> list[Node]:
        if len(args) != len(graph.input):
            raise Error(f"its body takes {len(graph.input)} inputs, not {len(args)}")
        own: dict[str, Node] = {t.name: Constant(self._reader.read(t)) for t in graph.initializer}
        own.update(zip([value.name for value in graph.input], args, strict=True))
        inner = replace(scope, values=ChainMap(own, scope.values), depth=scope.depth + 1)
        return self.convert(graph.node, [output.name for output in graph.output], inner)


def _key(node: NodeProto) -> str:
    """Its name in the table of converters."""
    return node.op_type if node.domain in STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"


def _users_converter(node: NodeProto) -> Converter | None:
    """A registered operator serves the nodes whose domain and type spell its name."""
    op = None if node.domain in STANDARD_DOMAINS else registered(_key(node))
    if op is None:
        return None
    return lambda n: op.expand(n.operands, op.attributes(n.attrs))


def inputs_of(node: NodeProto) -> Iterator[str]:
    """Its branches may use outer values too."""
    yield from node.input
    for graph in (proto.g for proto in node.attribute if proto.type == AttributeProto.GRAPH):
        yield from (output.name for output in graph.output)
        for inner in graph.node:
            yield from inputs_of(inner)


def in_order(nodes: Sequence[NodeProto], given: Mapping[str, Node]) -> list[NodeProto]:
    """Graph editors often leave nodes out of order."""
    producer: dict[str, int] = {}
    for position, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in producer or name in given:
                raise Error(f"the value {name!r} is defined twice")
            producer[name] = position
    needs = {
        k: [producer[x] for x in inputs_of(node) if x in producer] for k, node in enumerate(nodes)
    }
    if all(max(earlier, default=-1) < position for position, earlier in needs.items()):
        return list(nodes)
    try:
        return [nodes[k] for k in graphlib.TopologicalSorter(needs).static_order()]
    except graphlib.CycleError as error:
        raise Error(f"the value {nodes[error.args[1][0]].output[0]!r} depends on itself") from None


def _domain(node: NodeProto) -> str:
    return "" if node.domain in STANDARD_DOMAINS else node.domain


def _find_schema(node: NodeProto, opset: int) -> Any:
    if node.op_type == "LayerNormalization":
        # ONNX Runtime's optimiser writes it into files of any opset.
        opset = max(opset, 17)
    if node.domain in PREVIEW_DOMAINS and onnx.defs.has(node.op_type, node.domain):
        return onnx.defs.get_schema(node.op_type, node.domain)
    if node.domain in STANDARD_DOMAINS and onnx.defs.has(node.op_type, opset):
        return onnx.defs.get_schema(node.op_type, opset)
    return None


def _schema(node: NodeProto, opset: int) -> Any:
    schema = _find_schema(node, opset)
    if schema is None:
        raise Error(f"opset {opset} has no such operator")
    # An older opset is fine for the operators that have not changed since.
    if opset < OLDEST_OPSET and _find_schema(node, OLDEST_OPSET).since_version > opset:
        raise Error(
            f"opset {opset} is too old; raise it to {OLDEST_OPSET} with onnx.version_converter"
        )
    if not schema.min_input <= len(node.input) <= schema.max_input or not node.output:
        raise Error(f"it cannot have {len(node.input)} inputs and {len(node.output)} outputs")
    return schema


def _with_defaults(given: Mapping[str, AttributeProto], schema: Any) -> dict[str, AttributeProto]:
    declared = schema.attributes
    for name, proto in given.items():
        if name not in declared or proto.type != int(declared[name].type):
            raise Error(f"the attribute {name!r} is unknown in this opset, or of a wrong type")
    if missing := [name for name, x in declared.items() if x.required and name not in given]:
        raise Error(f"the attribute {missing[0]!r} is missing")
    return {name: x.default_value for name, x in declared.items() if x.default_value.type} | dict(
        given
    )


def has_function(schema: Any) -> bool:
    if schema is None:
        return False
    return bool(schema.function_opset_versions or schema.context_dependent_function_opset_versions)


def _standard_function(
    schema: Any,
    node: NodeProto,
    inputs: Sequence[Node | None],
    protos: Mapping[str, AttributeProto],
    opset: int,
) -> FunctionProto:
    """A body is written in an opset of its own, which may be newer than the model's."""
    versions = schema.function_opset_versions or schema.context_dependent_function_opset_versions
    version = max((number for number in versions if number <= opset), default=min(versions))
    if schema.function_opset_versions:
        return FunctionProto.FromString(schema.get_function_with_opset_version(version))
    names = [name if x is not None else "" for name, x in zip(node.input, inputs, strict=True)]
    resolved = NodeProto(
        op_type=node.op_type, domain=schema.domain, input=names, output=node.output
    )
    for name, proto in protos.items():
        resolved.attribute.append(proto)
        resolved.attribute[-1].name = name
    types = [(onnx.TypeProto() if x is None else type_proto(x)).SerializeToString() for x in inputs]
    try:
        body = schema.get_context_dependent_function_with_opset_version(
            version, resolved.SerializeToString(), types
        )
    except (ValueError, RuntimeError, onnx.shape_inference.InferenceError) as error:
        raise Error(str(error)) from None
    if not body:
        raise Error("the standard gives no definition for these inputs and attributes")
    return FunctionProto.FromString(body)
