"""Every TVM name that exists here, by the module that TVM keeps it in."""

from functools import partial
from typing import Any

from tilewright.errors import Error
from tilewright.executor import evaluate, graph_module, history, kernels, library, module, prepare
from tilewright.graph import ir, operators, patterns, rewriting, structure, types, visitors, walk
from tilewright.graph.devices import VirtualDevice
from tilewright.graph.module import IRModule
from tilewright.graph.operators.custom import register_operator
from tilewright.graph.passes import catalog, instruments, manager, storage_ids
from tilewright.graph.scope_builder import ScopeBuilder
from tilewright.graph.text import parser
from tilewright.loop import language, primitives, stmt
from tilewright.ops.operator import Kind, TensorType
from tilewright.remote import client
from tilewright.remote.server import Server
from tilewright.runtime import devices, ndarray, params
from tilewright.schedule import ScheduleError, Trace
from tilewright.target.targets import TAGS
from tilewright.tvm import (
    autotvm_front,
    front,
    meta_schedule_front,
    msc_config,
    msc_front,
    msc_workspace,
    targets,
    testing_tools,
    torch_models,
    workloads,
)

Names = dict[str, Any]


def _take(source: object, names: str) -> Names:
    return {name: getattr(source, name) for name in names.split()}


def _operators(prefix: str) -> Names:
    split = {name: name.rpartition(".") for name in operators.OPERATORS}
    return {parts[2]: operators.get(name) for name, parts in split.items() if parts[0] == prefix}


_DEVICES: Names = {
    name: partial(devices.device, name) for name in (*devices.DEVICE_TYPES, "gpu", "cl")
}
_DEVICES["device"] = devices.device
_ARRAYS = _DEVICES | _take(ndarray, "NDArray array empty from_dlpack")
_CONTAINERS = _take(graph_module, "Map ShapeTuple String") | {"Array": list}
_PARAMS = _take(params, "save_param_dict load_param_dict")
_MODULE = _take(module, "Module BenchmarkResult") | _take(kernels, "load_module")
_STRUCTURE = _take(structure, "structural_equal assert_structural_equal structural_hash")
_TYPES = _take(types, "TupleType FuncType") | {"TensorType": TensorType}
_RELAY_TYPES = _TYPES | {
    "Any": front.any_size,
    "scalar_type": front.scalar_type,
    "Type": types.Type,
}
_EXPRESSIONS = _take(ir, "Var GlobalVar Constant Call Tuple TupleGetItem Let If")
_EXPRESSIONS |= {"Expr": ir.Node, "var": front.var, "const": front.const, "bind": walk.bind}
_EXPRESSIONS |= {"TupleWrapper": operators.TupleWrapper}
_VISITORS = _take(visitors, "ExprFunctor ExprVisitor ExprMutator")
_MANAGER = _take(manager, "Pass ModulePass PassInfo PassContext Sequential module_pass")
_MANAGER |= _take(catalog, "PrintIR")
_INSTRUMENTS = _take(
    instruments, "PassInstrument pass_instrument PassTimingInstrument PrintBeforeAll PrintAfterAll"
)
_PASSES = _take(
    catalog,
    "InferType FoldConstant SimplifyInference EliminateCommonSubexpr DeadCodeElimination "
    "ConvertLayout FuseOps PlanDevices ToGraphNormalForm RemoveUnusedFunctions "
    "SimplifyExpr CanonicalizeOps FoldScaleAxis DynamicToStatic",
)
_TENSOR_OPERATORS = _operators("")
_ANNOTATIONS = _operators("annotation") | {"on_device": operators.get("on_device")}
_BUILD = _take(front, "build optimize create_executor")
_PARSER = {"parse": parser.parse, "fromtext": parser.parse, "parse_expr": parser.parse_expr}
_FUNCTIONS = (*primitives.TRANSCENDENTAL, "sqrt", "floor", "ceil", "round", "abs")
_SCALARS: Names = {name: language.primitive(name) for name in _FUNCTIONS}
_SCALARS |= _take(language, "if_then_else floordiv floormod const") | {"sigmoid": front.sigmoid}
_SCALARS |= {"indexdiv": language.floordiv, "indexmod": language.floormod}
_SCALARS |= {
    "power": language.primitive("pow"),
    "all": front.joined("and"),
    "any": front.joined("or"),
}
_SCALARS |= {
    "sum": language.reducer("add"),
    "max": language.reducer("max"),
    "min": language.reducer("min"),
}
_SCHEDULE = {"Schedule": front.Schedule, "ScheduleError": ScheduleError, "Trace": Trace}
_DATABASE = _take(history, "MemoryDatabase PyDatabase Workload TuningRecord")
_INTEGRATION = _take(history, "ApplyHistoryBest ExtractedTask")
_INTEGRATION["extract_task_from_relay"] = history.extract_tasks
_ERRORS = dict.fromkeys(("TVMError", "DiagnosticError"), Error)
_FIXED = {"apply_fixed_schedules": front.apply_fixed_schedules}
_TUNE = _take(meta_schedule_front, "tune_relay tune_tir ReplayTraceConfig EvolutionarySearchConfig")
_AUTOTVM_TASKS = _take(autotvm_front, "Task extract_from_program extract_from_multiple_program")
_MEASURE = _take(
    autotvm_front, "measure_option LocalBuilder LocalRunner MeasureInput MeasureResult"
)

MODULES: dict[str, Names] = {
    "": _DEVICES
    | {"IRModule": IRModule, "TVMError": Error, "build": front.build_kernel}
    | _take(front, "get_global_func")
    # The last release that had Relay, for programs that choose a spelling by version.
    | {"__version__": "0.19.0+tilewright"},
    "autotvm": _MEASURE | _take(autotvm_front, "apply_history_best"),
    "autotvm.callback": _take(autotvm_front, "log_to_file progress_bar"),
    "autotvm.measure": _MEASURE,
    "autotvm.record": _take(autotvm_front, "pick_best"),
    "autotvm.task": _AUTOTVM_TASKS,
    "autotvm.tuner": _take(autotvm_front, "RandomTuner")
    | dict.fromkeys(("GATuner", "XGBTuner"), autotvm_front.GuidedTuner),
    "container": _CONTAINERS,
    "contrib": {},
    "contrib.graph_executor": _take(graph_module, "GraphModule create"),
    "contrib.graph_runtime": _take(graph_module, "GraphModule create"),
    "contrib.msc": {},
    "contrib.msc.core": {},
    "contrib.msc.core.tools": _take(msc_config, "ToolType"),
    "contrib.msc.core.tools.quantize": _take(msc_config, "QuantizeStage"),
    "contrib.msc.core.utils": _take(msc_config, "MSCFramework MSCStage")
    | _take(msc_front, "dict_equal")
    | dict.fromkeys(("msc_dir", "MSCDirectory"), msc_workspace.MSCDirectory),
    "contrib.msc.core.utils.namespace": _take(msc_config, "MSCFramework"),
    "contrib.msc.pipeline": _take(msc_front, "MSCManager"),
    "contrib.utils": {"tempdir": front.TempDirectory, "TempDirectory": front.TempDirectory},
    "error": _ERRORS,
    "instrument": _INSTRUMENTS,
    "ir": _STRUCTURE
    | _TYPES
    | {"IRModule": IRModule, "Op": operators.NamedOperator, "GlobalVar": ir.GlobalVar}
    | {"RelayExpr": ir.Node, "Attrs": ir.Attrs, "Type": types.Type}
    | _take(front, "save_json load_json"),
    "ir.base": _STRUCTURE | _take(front, "save_json load_json"),
    "ir.container": _CONTAINERS,
    "ir.instrument": _INSTRUMENTS,
    "ir.module": {"IRModule": IRModule},
    "ir.op": {"Op": operators.NamedOperator},
    "ir.transform": _MANAGER,
    "ir.type": _TYPES,
    "meta_schedule": _INTEGRATION | _TUNE,
    "meta_schedule.database": _DATABASE,
    "meta_schedule.integration": _INTEGRATION,
    "meta_schedule.testing": _FIXED | _take(torch_models, "MODEL_TYPE MODEL_TYPES get_torch_model"),
    "meta_schedule.testing.utils": _FIXED,
    "meta_schedule.tune": _TUNE,
    "nd": _ARRAYS,
    "parser": _PARSER,
    "relay": _TENSOR_OPERATORS
    | _EXPRESSIONS
    | _RELAY_TYPES
    | _VISITORS
    | _BUILD
    | _PARSER
    | _PARAMS
    | {"Function": ir.Function, "ScopeBuilder": ScopeBuilder, "build_config": manager.PassContext},
    "relay.analysis": _take(walk, "free_vars bound_vars all_vars post_order_visit")
    | _take(front, "list_op_freqs"),
    "relay.annotation": _ANNOTATIONS,
    "relay.backend": {"Executor": front.Choice, "Runtime": front.Choice},
    "relay.backend._backend": {"GraphPlanMemory": storage_ids.plan_storage},
    "relay.backend.executor_factory": {"GraphExecutorFactoryModule": library.Factory},
    "relay.backend.vm": {"compile": front.compile_for_vm},
    "relay.build_module": _BUILD | _take(prepare, "bind_params_by_name"),
    "relay.dataflow_pattern": _take(
        patterns,
        "DFPattern CallPattern AltPattern wildcard is_op is_var is_constant is_expr is_tuple "
        "is_tuple_get_item is_if is_let has_type has_dtype has_shape has_attr",
    )
    | _take(rewriting, "DFPatternCallback rewrite partition")
    | {"match": patterns.DFPattern.match, "dominates": patterns.DominatorPattern}
    | {"FunctionPattern": patterns.is_function, "WildcardPattern": patterns.wildcard}
    | {"ConstantPattern": patterns.is_constant, "VarPattern": patterns.is_var}
    | {"TuplePattern": patterns.is_tuple, "TupleGetItemPattern": patterns.is_tuple_get_item}
    | {"ExprPattern": patterns.is_expr},
    "relay.expr": _EXPRESSIONS,
    "relay.expr_functor": _VISITORS,
    "relay.frontend": _take(front, "from_onnx from_pytorch"),
    "relay.function": {"Function": ir.Function, "FunctionWithFields": front.function_with_fields},
    "relay.image": _operators("image"),
    "relay.nn": _operators("nn"),
    "relay.op": _TENSOR_OPERATORS
    | {"get": operators.get, "register": register_operator, "OpPattern": Kind},
    "relay.op.annotation": _ANNOTATIONS,
    "relay.op.image": _operators("image"),
    "relay.op.nn": _operators("nn"),
    "relay.scope_builder": {"ScopeBuilder": ScopeBuilder},
    "relay.testing": _take(workloads, "create_workload")
    | _take(front, "run_opt_pass")
    | {"run_infer_type": partial(front.run_opt_pass, opt_pass=catalog.InferType())},
    "relay.testing.dcgan": workloads.network(workloads.dcgan),
    "relay.testing.init": _take(workloads, "create_workload"),
    "relay.testing.layers": _take(
        workloads, "batch_norm_infer conv2d conv3d conv2d_transpose dense_add_bias"
    ),
    "relay.testing.mlp": workloads.network(workloads.mlp),
    "relay.testing.mobilenet": workloads.network(workloads.mobilenet),
    "relay.testing.resnet": workloads.network(workloads.resnet),
    "relay.testing.resnet_3d": workloads.network(workloads.resnet_3d),
    "relay.transform": _PASSES
    | _take(manager, "function_pass FunctionPass PassContext Sequential")
    | _take(rewriting, "MergeComposite"),
    "relay.ty": _RELAY_TYPES,
    "relay.vm": {"compile": front.compile_for_vm},
    # It has no names, but programs import it whether or not they use a remote device.
    "rpc": {
        "Server": Server,
        "connect": client.connect,
        "RPCSession": client.Session,
        "LocalSession": client.local_session,
    },
    "runtime": _DEVICES
    | _MODULE
    | _PARAMS
    | _take(ndarray, "NDArray")
    | _take(devices, "Device")
    | _take(graph_module, "ShapeTuple String")
    | _take(front, "save_param_dict_to_file load_param_dict_from_file"),
    "runtime.container": _CONTAINERS,
    "runtime.module": _MODULE,
    "runtime.ndarray": _ARRAYS,
    "runtime.vm": _take(evaluate, "VirtualMachine"),
    "target": _take(targets, "Target make_compilation_config")
    | {"VirtualDevice": VirtualDevice}
    | {"list_tags": TAGS.copy, "cuda": partial(targets.Target, "cuda")},
    "target.target": {"Target": targets.Target},
    "te": _SCALARS
    | _take(language, "placeholder compute reduce_axis create_prim_func var")
    | {"size_var": language.var, "Tensor": language.UserTensor},
    "testing": _take(
        testing_tools,
        "assert_allclose device_enabled enabled_targets parametrize_targets parameter uses_gpu "
        "requires_x86 main",
    )
    | {
        f"requires_{name}": testing_tools.requires_device(name)
        for name in ("llvm", "cuda", "gpu", "opencl")
    },
    "tir": _SCALARS
    | _SCHEDULE
    | {
        "Any": front.any_size,
        "PrimFunc": stmt.Function,
        "IntImm": front.number,
        "FloatImm": front.number,
    },
    "tir.schedule": _SCHEDULE,
    "transform": _MANAGER,
}
