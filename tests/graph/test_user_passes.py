"""The passes that users call, and the machinery for writing their own."""

import copy
import pickle

import numpy as np
import pytest
from tilewright.tvm.relay import transform
from tilewright.tvm.relay.analysis import list_op_freqs
from tilewright.tvm.relay.testing import run_opt_pass

from tilewright import Error, tvm
from tilewright.graph.walk import all_nodes
from tilewright.tvm import relay

RNG = np.random.default_rng(0)
module_of = tvm.IRModule.from_expr


def weights(*shape):
    return relay.const(RNG.uniform(0.5, 1, shape))


def applied(expr, *passes):
    """Also checks that the answer stays the same."""
    before = transform.InferType()(module_of(expr))
    with tvm.transform.PassContext(opt_level=3):
        after = tvm.transform.Sequential(passes)(before)
    inputs = [RNG.uniform(-1, 1, param.shape) for param in before["main"].params]
    results = [relay.create_executor(mod=m).evaluate()(*inputs) for m in (before, after)]
    np.testing.assert_allclose(*map(np.asarray, results), rtol=1e-5, atol=1e-5)
    return after


def groups(expr, level=2):
    found = []
    body = run_opt_pass(expr, transform.FuseOps(level))
    for node in all_nodes(body):
        if isinstance(node, relay.Function):
            found.append(" ".join(list_op_freqs({"main": node})))
    return sorted(found)


def test_weights_and_parameters_get_types():
    x, p = relay.var("x", shape=(1, 3, 8, 8)), relay.var("p")
    y = relay.nn.conv2d(x, relay.var("w"), channels=4, kernel_size=(3, 3))
    y = relay.nn.dense(relay.nn.batch_flatten(y), relay.var("d"), units=5)
    y = relay.Function([p], relay.nn.bias_add(p, relay.var("b")))(y)
    main = transform.InferType()(module_of(y))["main"]
    shapes = {param.name_hint: param.checked_type.shape for param in main.params}
    assert shapes == {"x": (1, 3, 8, 8), "w": (4, 3, 3, 3), "d": (5, 144), "b": (5,)}
    assert main.ret_type == relay.TensorType((1, 5))


@pytest.mark.parametrize("is_global", [False, True])
def test_recursion_is_typed_and_interpreted(is_global):
    n, f = relay.var("n", "int32"), relay.GlobalVar("f") if is_global else relay.var("f")
    function = relay.Function([n], relay.If(n < 1, relay.const(0), n + f(n - 1)))
    m = relay.var("m", "int32")
    body = f(m) if is_global else relay.Let(f, function, f(m))
    module = module_of(body, {f: function} if is_global else None)
    for form in (module, relay.parse(module.astext()), transform.FuseOps()(module)):
        assert relay.create_executor("vm", form).evaluate()(1200).numpy() == 600 * 1201
    with pytest.raises(Error, match="recursion that depends on data"):
        relay.build(module, "llvm")


def test_type_errors_name_the_cause():
    x = relay.var("x", shape=(2, 3))
    for expr, message in [
        (x + relay.var("y", shape=(4,)), r"add\(float32\[2, 3\], float32\[4\]\)"),
        (x + relay.var("y"), "%y cannot be inferred"),
        (relay.If(x, x, x), "must be one bool"),
        (relay.TupleGetItem(relay.Tuple([x]), 1), "no field 1"),
        (relay.GlobalVar("g")(x), "@g is not in the module"),
        (relay.Function([x], x, relay.TensorType((3,))), "declared to return"),
    ]:
        with pytest.raises(tvm.TVMError, match=message):
            transform.InferType()(module_of(expr))


def test_replacing_a_function_retypes_its_callers():
    f, x, p = relay.GlobalVar("f"), *(relay.var(name, shape=(2, 3)) for name in "xp")
    module = tvm.IRModule({f: relay.Function([p], p)})
    module["main"] = relay.Function([x], relay.exp(f(x)))
    for _ in range(2):
        module = transform.InferType()(module)
    module["f"] = relay.Function([p], relay.sum(p))
    assert transform.InferType()(module)["main"].ret_type.shape == ()


def test_constants_are_narrowed_as_in_tvm():
    values = (1, 1.0, np.ones(2), np.arange(2), tvm.nd.array(np.ones(2)))
    dtypes = ["int32", "float32", "float32", "int32", "float64"]
    assert [relay.const(value).data.dtype for value in values] == dtypes


def test_simplifications():
    x, v = relay.var("x", shape=(2, 3, 4, 4)), relay.var("v")
    folded = applied(relay.Let(v, weights(4) * 2.0, x + v * v), transform.FoldConstant())
    assert list_op_freqs(folded) == {"add": 1}
    merged = applied(relay.exp(x) + relay.exp(x), transform.EliminateCommonSubexpr())
    assert list_op_freqs(merged) == {"exp": 1, "add": 1}
    skipped = transform.EliminateCommonSubexpr(lambda call: call.op.name == "exp")
    assert list_op_freqs(applied(relay.exp(x) + relay.exp(x), skipped))["exp"] == 2
    assert (
        list_op_freqs(applied(relay.Let(v, relay.exp(x), x), transform.DeadCodeElimination())) == {}
    )
    moved = relay.transpose(relay.transpose(x * 1.0, (1, 2, 0, 3)), (0, 3, 1, 2))
    plain = applied(relay.reshape(relay.reshape(moved, (-1,)), (6, 16)), transform.SimplifyExpr())
    assert list_op_freqs(plain) == {"transpose": 1, "reshape": 1}
    biased = applied(relay.nn.bias_add(x, weights(3)), transform.CanonicalizeOps())
    assert list_op_freqs(biased) == {"expand_dims": 1, "add": 1}


def test_batch_norm_folds_into_a_convolution():
    y = relay.nn.conv2d(relay.var("x", shape=(1, 3, 5, 5)), weights(3, 3, 3, 3))
    normed = relay.nn.dropout(relay.nn.batch_norm(y, *(weights(3) for _ in range(4)))[0])
    module = applied(normed, transform.SimplifyInference(), transform.FoldScaleAxis())
    assert list_op_freqs(module) == {"nn.conv2d": 1, "add": 1}
    for kept in (y * weights(3), y * weights(3, 1, 1) + y):
        assert "multiply" in list_op_freqs(applied(kept, transform.FoldScaleAxis()))


@pytest.mark.parametrize("layouts", [["NHWC", "default"], ["NHWC", "OHWI"], ["NCHW4c", "OIHW4o"]])
def test_convert_layout_leaves_transforms_only_at_the_ends(layouts):
    y = relay.nn.conv2d(relay.var("x", shape=(1, 4, 6, 6)), weights(4, 4, 1, 1))
    z = relay.nn.conv2d(relay.nn.relu(y * 0.5), weights(4, 1, 3, 3) / 9.0, padding=1, groups=4) + y
    if layouts[0] == "NHWC":
        z = relay.concatenate([relay.nn.bias_add(z, weights(4)), y], 1)
    z = relay.nn.max_pool2d(z, (2, 2))
    module = applied(z, transform.ConvertLayout({"nn.conv2d": layouts}), transform.FoldConstant())
    assert list_op_freqs(module)["layout_transform"] == 2


def test_fusion_follows_the_kinds():
    x = relay.var("x", shape=(4, 4))
    dense = relay.nn.dense(relay.exp(x), x)
    diamond = relay.tanh(dense) + relay.abs(dense)
    assert groups(diamond) == ["exp", "nn.dense tanh abs add"]
    assert groups(diamond, 0) == ["abs", "add", "exp", "nn.dense", "tanh"]
    assert groups(relay.nn.dense(x, x) + relay.nn.dense(x, x)) == ["nn.dense", "nn.dense add"]
    assert groups(relay.abs(relay.sum(relay.exp(x)))) == ["abs", "exp sum"]
    assert groups(relay.transpose(relay.nn.dense(x, x))) == ["nn.dense", "transpose"]
    assert groups(relay.Tuple([relay.exp(x), relay.abs(x)])) == ["abs", "exp"]
    joined = relay.concatenate([relay.exp(x), relay.transpose(x)], 0)
    assert groups(relay.abs(joined)) == ["exp transpose concatenate abs"]
    assert groups(relay.abs(relay.annotation.stop_fusion(relay.exp(x)))) == ["abs", "exp"]
    for _ in range(300):
        x = relay.tanh(x)
    assert groups(x) == ["tanh"] * 2


def plan_devices(expr):
    config = tvm.target.make_compilation_config(transform.PassContext(), ["llvm", "cuda"])
    return transform.PlanDevices(config)(module_of(expr))


def test_devices_spread_and_copies_appear():
    x, y = (relay.var(name, shape=(4,)) for name in "xy")
    module = plan_devices(relay.annotation.on_device(relay.exp(x), tvm.cuda()) + y)
    assert [p.virtual_device_.device_type_int for p in module["main"].params] == [2, 1]
    assert list_op_freqs(module) == {"exp": 1, "device_copy": 1, "add": 1}
    assert tvm.ir.structural_equal(relay.parse(module.astext()), module)
    with pytest.raises(Error, match="placed on cuda; add that to the list of targets"):
        relay.build(module, "llvm")
    with pytest.raises(Error, match="add a device_copy"):
        plan_devices(relay.device_copy(x, tvm.cpu(), tvm.cuda()) + x)
    local = relay.device_copy(relay.annotation.on_device(-x, "cpu"), tvm.cpu(), tvm.cpu())
    assert relay.create_executor("graph", local).evaluate()(np.ones(4)).numpy().sum() == -4


def test_textures_are_reused_only_among_themselves():
    texture, plain = (
        tvm.target.VirtualDevice(tvm.cpu(), None, scope) for scope in ("global.texture", "global")
    )
    y = relay.device_copy(relay.var("x", shape=(1, 2, 4, 4, 4)), plain, texture)
    y = relay.device_copy(relay.exp(relay.exp(relay.exp(y))), texture, plain)
    main = transform.FuseOps(0)(plan_devices(y))["main"]
    plan = relay.backend._backend.GraphPlanMemory(main).expr_to_storage_info
    assert [info.storage_ids[0] for info in plan.values()] == [0, 1, 2, 1, 2, 3]
    assert [info.storage_sizes[0] for info in plan.values()] == [512, 0, 0, 0, 0, 512]


def test_the_context_chooses_passes_and_tells_instruments():
    @tvm.instrument.pass_instrument
    class Log(list):
        def should_run(self, module, info):
            return info.name != "vetoed"

        def run_after_pass(self, module, info):
            self.append(info.name)

    def step(name, level, required=None):
        return tvm.transform.module_pass(lambda module, _: module, level, name, required)

    steps = [step("low", 1, ["InferType"]), step("high", 3), step("forced", 4)]
    sequence = tvm.transform.Sequential([*steps, step("off", 0), step("vetoed", 0)])
    log = Log()
    with tvm.transform.PassContext(2, ["forced"], ["off"], [log]):
        sequence(module_of(relay.const(1)))
    assert log == ["InferType", "low", "forced", "sequential"]


def test_a_mutator_in_a_function_pass_handles_deep_graphs():
    class Swap(relay.ExprMutator):
        def visit_call(self, call):
            return relay.abs(*super().visit_call(call).args)

    @transform.function_pass(opt_level=1)
    class Swapping:
        def __init__(self, mutator):
            self.mutator = mutator

        def transform_function(self, function, module, context):
            assert module.attrs["owner"] == "test"
            return self.mutator.visit(function)

    class Count(relay.ExprVisitor):
        calls = 0

        def visit_call(self, call):
            self.calls += 1
            super().visit_call(call)

    y = relay.var("x", shape=(2,))
    for _ in range(5000):
        y = relay.exp(y)
    module = Swapping(Swap())(module_of(y).with_attr("owner", "test"))
    (counter := Count()).visit(module["main"])
    assert list_op_freqs(module) == {"abs": counter.calls} == {"abs": 5000}


def test_structure_ignores_names_but_not_values_or_sharing():
    def make(name="x", value=1.0, axis=0, is_shared=True):
        x = relay.var(name, shape=(2, 2))
        y = relay.sum(x + value, axis)
        return relay.Function([x], y * (y if is_shared else relay.sum(x + value, axis)))

    equal, hashed = tvm.ir.structural_equal, tvm.ir.structural_hash
    assert equal(make(), make("y")) and hashed(make()) == hashed(make("y"))
    for other in (make(value=2.0), make(axis=1), make(is_shared=False)):
        assert not equal(make(), other) and hashed(make()) != hashed(other)
    assert not equal(make().body, make().body)
    assert equal(make().body, make().body, map_free_vars=True)


def test_modules_copy_and_pickle():
    y = relay.nn.dense(relay.var("x", shape=(1, 2)) + weights(2), relay.var("w"), units=3)
    module = module_of(y).with_attr("owner", "test")
    for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert tvm.ir.structural_equal(twin, module) and twin.attrs == module.attrs
        del twin["main"]
    assert tvm.ir.structural_equal(pickle.loads(pickle.dumps(y)), y, map_free_vars=True)
    assert tvm.ir.structural_equal(tvm.ir.load_json(tvm.ir.save_json(module)), module)
    with pytest.raises(Error, match="astext"):
        tvm.ir.load_json('{"root": 1, "nodes": []}')
