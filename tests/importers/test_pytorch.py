"""The PyTorch front, against torch itself."""

import subprocess
import sys
from collections import namedtuple

import numpy as np
import pytest

import tilewright as tw

torch = pytest.importorskip("torch")
nn, F, Dim = torch.nn, torch.nn.functional, torch.export.Dim


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_same(got, expected, path="result"):
    if isinstance(expected, torch.Tensor):
        expected = expected.detach().numpy()
        got = got.detach().numpy() if isinstance(got, torch.Tensor) else got
        np.testing.assert_allclose(got, expected, 1e-4, 1e-5, err_msg=path, strict=True)
    elif isinstance(expected, dict):
        assert list(got) == list(expected)
        for key in expected:
            assert_same(got[key], expected[key], f"{path}.{key}")
    elif isinstance(expected, tuple | list):
        assert isinstance(got, list) == isinstance(expected, list)
        for position, pair in enumerate(zip(got, expected, strict=True)):
            assert_same(*pair, f"{path}.{position}")
    else:
        assert (got, type(got)) == (expected, type(expected))


def check(function, *args, others=(), **options):
    module = function if isinstance(function, nn.Module) else Calls(function)
    model = tw.compile(module, example_inputs=args, **options)
    for inputs in (args, *others):
        assert_same(model(*inputs), module(*inputs))
    return model


def small_net():
    net = nn.Sequential(
        *(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.Hardswish(), nn.MaxPool2d(2)),
        *(nn.Dropout(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4)),
    )
    net(torch.randn(4, 3, 12, 12))
    return net.eval()


def test_arithmetic_follows_torch():
    def f(a, b, x):
        return {
            "floor": (a // b, a % b, x // 0.1, torch.div(a, b, rounding_mode="trunc"), a.fmod(b)),
            "promotion": (a / b, a * 0.5, a.int() + b[0], x + a, (a > 0) + (b > 0), a.sqrt()),
            "compared": (a < 7.5, a == b, x != 1, (a > 0).sum(), x.double() * x),
            "functions": (torch.atan2(x, b), x.clamp(min=0), x**2, x.sub(a, alpha=2), x.round()),
            "reduced": (x.max(0).indices, x.var(), x.argmin(), a.prod(), x.any(), x.norm()),
        }

    a, b = torch.tensor([8, -8, 7, -7]), torch.tensor([-3, 3, -2, 2])
    check(f, a, b, torch.tensor([1.0, -2.5, 0.0, 0.35]))


def test_indexing_and_rearranging():
    def f(x, at):
        y = x.clone()
        y[:, 1::2] = 5
        y[0, :, at] = x[1, :, :2]
        y[y < -1] = 0
        return {
            "written": (y, x.index_add(2, at, x[..., :2]), x.scatter(2, at.expand(1, 2, 2), 3.0)),
            "read": (x[at % 2, :, at], x[:, at % 3, at], x[..., -1], x.diagonal(1, 1, 2)),
            "moved": (x.roll(1, 2), x.flip(1), x.unfold(1, 2, 1), x.repeat(2, 1, 1, 1), x.tril()),
            "padded": (F.pad(x, (1, 2), "reflect"), F.pad(x, (1, -1, 0, 2), value=3)),
            "strided": x.transpose(0, 2).as_strided((3, 2), (2, 5), 1),
            "ordered": (*x.topk(2), x.argsort(1), x.cumsum(1), *x.split(3, 2)),
        }

    check(f, torch.randn(2, 3, 4), torch.tensor([3, 0]))


def test_layers():
    def f(x, w):
        return {
            "conv": F.conv_transpose2d(x, w, None, 2, 1, 1),
            "pools": (*F.max_pool2d(x, 3, 2, 1, 1, True, True), F.avg_pool2d(x[0], 2, 1, 1)),
            "norms": (F.group_norm(x, 2), F.instance_norm(x), F.layer_norm(x, (5, 6))),
            "nearest": F.interpolate(x, scale_factor=1.7),
            "linear": F.interpolate(x, scale_factor=2.5, mode="bilinear"),
            "cubic": F.interpolate(x, (7, 4), mode="bicubic", align_corners=True),
        }

    check(f, torch.randn(2, 4, 5, 6), torch.randn(4, 2, 3, 3))


def test_an_attention_row_that_is_all_masked_is_zero():
    def f(q, k, mask):
        attend = F.scaled_dot_product_attention
        return attend(q, q, q, mask), attend(q, k, k, is_causal=True, enable_gqa=True)

    mask = torch.tensor([[True, False, True], [False] * 3, [True] * 3])
    check(f, torch.randn(1, 4, 3, 8), torch.randn(1, 2, 5, 8), mask)


def test_one_compile_serves_every_size_in_range():
    sizes = {0: Dim("batch", max=6), 2: Dim.DYNAMIC, 3: Dim.DYNAMIC}
    others = [(torch.randn(1, 3, 9, 21),), (torch.randn(6, 3, 16, 8),)]
    model = check(small_net(), torch.randn(2, 3, 12, 14), dynamic_shapes=[sizes], others=others)
    assert model.inputs[0].shape[:2] == ("batch", 3)
    with pytest.raises(tw.Error, match="batch was exported to be at most 6"):
        model(torch.randn(7, 3, 12, 12))


def test_derived_sizes_and_the_assumptions_of_a_trace_are_checked(tmp_path):
    def f(x, y):
        return y[1:] + x[: x.shape[0]] * x.shape[0], y[:1], x.shape[0] // 2

    n = Dim("n")
    args, others = (torch.randn(4), torch.randn(5)), [(torch.randn(7), torch.randn(8))]
    model = check(f, *args, dynamic_shapes=({0: n}, {0: n + 1}), others=others)
    with pytest.raises(tw.Error, match=r"n \+ 1"):
        model(torch.randn(4), torch.randn(4))
    by_parity = Calls(lambda *xs: -xs[0] if xs[0].shape[0] % 2 else xs[0] + 1)
    program = torch.export.export(by_parity, args[1:], dynamic_shapes=[({0: Dim.AUTO},)])
    torch.export.save(program, tmp_path / "odd.pt2")
    for model in map(tw.compile, (program, tmp_path / "odd.pt2")):
        assert_same(model(others[0][0]), -others[0][0])
        with pytest.raises(tw.Error, match="assumed"):
            model(args[0])


def test_sizes_and_branches_that_depend_on_data():
    def f(x):
        return x[x > 0] * 2, x.nonzero(), torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))

    check(f, torch.tensor([[1.0, 0], [-2, 3]]), others=[(-torch.ones(2, 2),)])


def test_nesting_survives_saving_and_needs_no_torch(tmp_path):
    pair = namedtuple("pair", "low high")

    def f(x, parts, *, scale, more):
        return {"sum": [x + parts[0], None], "ends": pair(parts[1] * scale, more["y"]), "n": 3}

    x = torch.ones(2)
    args, named = (x, [x, x]), {"scale": 2, "more": {"y": x}}
    model = tw.compile(Calls(f), example_inputs=args, example_kwargs=named)
    args = (x, [2 * x, 3 * x])
    assert_same(model(*args, **named), f(*args, **named))
    assert [spec.name for spec in model.inputs] == ["x", "parts.0", "parts.1", "more.y"]
    for change, message in (({"scale": 3}, "was 2"), ({"more": {}}, "keys"), ({"z": x}, "'z'")):
        with pytest.raises(tw.Error, match=message):
            model(*args, **named | change)
    model.save(tmp_path / "m.tw")
    script = (
        "import sys, numpy as np, tilewright as tw; tw.compile; x = np.ones(2, 'float32')\n"
        "y = tw.load(sys.argv[1])(x, (x, x), more={'y': x})\n"
        "assert y['ends'].low[0] == 2 and y['sum'][1] is None and 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "m.tw"], check=True)


def test_exported_programs_and_their_files(tmp_path):
    from typer.testing import CliRunner

    from tilewright.cli.commands import app

    net, x = small_net(), torch.randn(3, 3, 8, 8)
    program = torch.export.export(net, (x,), dynamic_shapes=[{0: Dim("batch")}])
    assert_same(tw.compile(program, shapes={"batch": 1})(x[:1]), net(x[:1]))
    torch.export.save(program, tmp_path / "net.pt2")
    CliRunner().invoke(app, ["compile", str(tmp_path / "net.pt2")], catch_exceptions=False)
    assert_same(tw.load(tmp_path / "net.tw")(x[:2]), net(x[:2]))
    (tmp_path / "bad.pt2").write_text("text")
    for name, message in (("bad.pt2", "torch.export.save"), ("none.pt2", "cannot read")):
        with pytest.raises(tw.Error, match=message):
            tw.compile(tmp_path / name)


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (nn.Dropout(), r"eval\(\)"),
        (nn.BatchNorm1d(2), r"eval\(\)"),
        (Calls(lambda x: x.add_(1) * 2), "changes its input 'x'"),
        (Calls(lambda x: x.lgamma() + x.digamma()), r"digamma.*lgamma"),
        (Calls(lambda x: x if x.sum() > 0 else -x), "cannot trace"),
    ],
)
def test_refusals(module, message):
    with pytest.raises(tw.Error, match=message):
        tw.compile(module, example_inputs=(torch.randn(2, 2),))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("is_traced", [False, True])
def test_from_pytorch(is_traced):
    from tilewright.tvm import relay

    net, x = small_net(), torch.randn(1, 3, 8, 8)
    if is_traced and not hasattr(torch.jit, "trace"):
        pytest.skip("this version of torch has dropped TorchScript")
    source = torch.jit.trace(net, x) if is_traced else net
    module, params = relay.frontend.from_pytorch(source, [("data", x.shape)])
    assert module["main"].params[0].name_hint == "data"
    run = relay.create_executor("graph", module, params=params).evaluate()
    assert_same(run(x.numpy()).numpy(), net(x))


def compiled(function, **options):
    from tilewright.torch_backend import backend

    torch.compiler.reset()
    return torch.compile(function, backend=backend, **options)


@pytest.mark.parametrize("options", [{}, {"freeze": True}])
def test_torch_compile_follows_sizes_and_weights_and_refuses_gradients(options):
    net = small_net()
    fast = compiled(net, options=options)
    for batch in (2, 3, 5):
        x = torch.randn(batch, 3, 8, 8)
        assert_same(fast(x), net(x))
    net[0].weight.data.mul_(2)
    assert_same(fast(x), net(x))
    if not options:
        net[0].weight.data[0, 0, 0, 1] = 5
        assert_same(fast(x), net(x))
    with pytest.raises(tw.Error, match="no gradients"):
        fast(x).sum().backward()


def test_torch_compile_takes_changing_numbers():
    fast, x = compiled(lambda x, factor: x * factor), torch.randn(3)
    for factor in (0.5, 0.7, 0.9):
        assert_same(fast(x, factor), x * factor)


def test_torch_compile_refuses_a_mutation_that_needs_a_gradient():
    fast = compiled(lambda x, w: x.add_(w) * 2)
    with pytest.raises(Exception, match="would lose a gradient"):
        fast(torch.zeros(2), torch.ones(2, requires_grad=True))


def test_torch_compile_keeps_mutations_and_views():
    def f(x, y, n):
        x.add_(n)
        return y[1:], (x * 2).t()

    fast, x, y = compiled(f, dynamic=True), torch.zeros(2, 3), torch.zeros(4)
    for n in (5, -3):
        view, doubled = fast(x, y, n)
    view += 1
    assert_same([x, y, doubled], [torch.full((2, 3), 2.0), torch.arange(4.0).sign(), 2 * x.t()])


def test_a_tensor_that_is_negated_only_by_a_flag_is_refused():
    model = tw.compile(torch.nn.ReLU(), example_inputs=(torch.ones(2),))
    x = torch.tensor([1 + 2j, 3 - 4j]).conj().imag
    with pytest.raises(tw.Error, match="negated view"):
        model(x)
    assert model(x.resolve_neg()).tolist() == [0, 4]
