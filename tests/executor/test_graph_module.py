import subprocess
import sys

import numpy as np
import pytest
from tilewright.tvm.contrib import graph_executor

from tilewright import Error, tvm
from tilewright.tvm import relay

RNG = np.random.default_rng(0)
X, W, OTHER = (RNG.integers(-4, 5, shape).astype("float32") for shape in [(2, 4), (3, 4), (3, 4)])


def build(rows=2):
    y = relay.nn.dense(relay.var("x", shape=(rows, 4)), relay.var("w", shape=(3, 4)))
    return relay.build(tvm.IRModule.from_expr(relay.nn.relu(y)), "llvm", params={"w": W})


def start(lib):
    return graph_executor.GraphModule(lib["default"](tvm.cpu()))


def check(module, weight, x=X):
    module.run(x=x)
    np.testing.assert_array_equal(module.get_output(0).numpy(), np.maximum(x @ weight.T, 0))


def test_questions_and_mistakes():
    module = start(build())
    assert (module.get_num_inputs(), module.get_num_outputs()) == (2, 1)
    assert [module.get_input_index(name) for name in ("x", "p0", "w")] == [0, 1, -1]
    assert module.get_input_info() == ({"x": (2, 4)}, {"x": "float32"})
    module.set_input(np.int64(0), X, folded_away=W)
    np.testing.assert_array_equal(module.get_input("x", tvm.nd.empty((2, 4))).numpy(), X)
    assert len(module.benchmark(tvm.cpu(), repeat=2, end_to_end=True, x=X).results) == 2
    for mistake, message in [
        (lambda: module.set_input("y", X), "no input 'y'"),
        (lambda: module.set_input("x", W), "input 'x': .*shape"),
        (lambda: module.set_input("p0", X), "input 'p0': .*shape"),
        (lambda: module.get_output(1), "no output 1"),
        (lambda: module.set_input_zero_copy("x", X.astype("int32")), "float32"),
        (lambda: module.set_input_zero_copy("x", np.asfortranarray(X)), "contiguous"),
    ]:
        with pytest.raises(Error, match=message):
            mistake()
    check(module, W)


@pytest.mark.parametrize("how", ["set_input", "load_params", "copyfrom", "share_params"])
@pytest.mark.parametrize("rows", [2, relay.Any()])
def test_weights_can_be_replaced_after_loading(how, rows, tmp_path):
    build(rows).export_library(tmp_path / "model.so")
    lib = tvm.runtime.load_module(str(tmp_path / "model.so"))
    module, untouched = start(lib), start(lib)
    for weight in (OTHER, W):
        blob = relay.save_param_dict({"p0": weight})
        if how == "set_input":
            module.set_input("p0", weight)
        elif how == "copyfrom":
            module.get_input("p0").copyfrom(weight)
        elif how == "load_params":
            module.load_params(blob)
        else:
            (owner := start(lib)).load_params(blob)
            module.share_params(owner, blob)
        check(module, weight)
        check(untouched, W)


def test_zero_copy_uses_the_callers_arrays():
    module, x, y = start(build()), tvm.nd.empty((2, 4)), tvm.nd.empty((2, 3))
    module.set_input_zero_copy(x=x)
    module.set_output_zero_copy(0, y)
    x.copyfrom(X)
    module.run()
    np.testing.assert_array_equal(y.numpy(), np.maximum(X @ W.T, 0))


def test_symbolic_sizes_follow_the_input():
    graph, lib, params = build(relay.Any())
    module = graph_executor.create(graph, lib, tvm.cpu())
    module.set_input(**params)
    for x in (X, OTHER, X[:1]):
        check(module, W, x)


@pytest.mark.parametrize("kind", ["debug", "graph"])
def test_symbolic_sizes_pass_through_calls_and_branches(kind):
    x, y, p = (relay.var(name, shape=(relay.Any(), 4)) for name in "xyp")
    double = relay.Function([p], p + p)
    body = double(relay.If(relay.sum(x) > relay.sum(y), x, y))
    body = relay.concatenate([body, double.with_attr("Primitive", 1)(relay.const(W))], 0)
    result = relay.create_executor(kind).evaluate(relay.Function([x, y], body))(X, X + 1)
    np.testing.assert_array_equal(result.numpy(), 2 * np.concatenate([X + 1, W]))


def test_an_expression_may_call_main():
    module = tvm.IRModule.from_expr(relay.var("x", "float32") * 2.0)
    call = module.get_global_var("main")(relay.const(3.0)) + 1.0
    assert relay.create_executor("graph", module).evaluate(call).numpy() == 7


def test_the_virtual_machine():
    y = relay.nn.dense(relay.var("x", shape=(relay.Any(), 4)), relay.var("w", shape=(3, 4)))
    code = relay.vm.compile(tvm.IRModule.from_expr(y), "llvm", params={"w": W})
    machine = tvm.runtime.vm.VirtualMachine(code, tvm.cpu())
    np.testing.assert_array_equal(machine.run(X).numpy(), X @ W.T)
    machine.set_input("main", x=W)
    machine.invoke_stateful("main")
    np.testing.assert_array_equal(machine.get_outputs()[0].numpy(), W @ W.T)


def test_a_primitive_function_is_one_kernel():
    def kernels(is_primitive):
        p, x = (relay.var(name, shape=(2, 4)) for name in "px")
        y = relay.nn.dense(relay.nn.dense(p, relay.const(W)), relay.const(W.T))
        function = relay.Function([p], relay.Tuple([y, relay.sum(y), p]))
        call = function.with_attr("Primitive", is_primitive)(x)
        model = relay.build(relay.Function([x], call), "llvm").lib.model
        np.testing.assert_array_equal(next(iter(model.run({"x": X}).values())), X @ W.T @ W)
        return {step.kernel for step, _ in model.time_steps({"x": X})}

    assert len(kernels(1)) == 1 < len(kernels(0))


def test_a_script_loads_an_export_in_a_fresh_process(tmp_path):
    build().export_library(tmp_path / "model.so")
    (tmp_path / "deploy.py").write_text(
        "import sys, numpy, tvm\n"
        "from tvm.contrib import graph_executor\n"
        "lib = tvm.runtime.load_module(sys.argv[2])\n"
        "module = graph_executor.GraphModule(lib['default'](tvm.cpu()))\n"
        "module.run(x=numpy.ones((2, 4)))\n"
        "print(module.get_output(0).numpy()[0].tolist())\n"
        "from tvm import auto_scheduler\n"
    )
    command = [sys.executable, "-m", "tilewright", "tvm", "deploy.py", "--model", "model.so"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert done.stdout.strip() == str(np.maximum(W.sum(1), 0).tolist())
    assert done.returncode == 1 and "does not have TVM's `tvm.auto_scheduler`" in done.stderr


@pytest.mark.parametrize("kind", ["debug", "graph"])
def test_a_variable_that_is_bound_twice_means_the_innermost(kind):
    x, y = (relay.var(name, "float32") for name in "xy")
    shared = x + 1.0
    inner = relay.Function([x], shared)
    lets = relay.Let(y, x, relay.Let(y, y * 2.0, y) + y)
    body = relay.Tuple([shared, inner(x * 10.0), inner.with_attr("Primitive", 1)(-x), lets])
    results = relay.create_executor(kind, body, params={"x": np.float32(2)}).evaluate()()
    assert [result.numpy() for result in results] == [3, 21, -1, 6]


def test_recursion_of_a_known_depth_compiles():
    module = relay.parse("""
        def @f(%n: int32, %x: float32) { if (%n == 0) { %x } else { @f(%n - 1, %x * 2f) } }
        def @main(%x: float32) { @f(3, %x) }
    """)
    assert relay.create_executor("graph", module).evaluate()(1).numpy() == 8
