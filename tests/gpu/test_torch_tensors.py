"""Torch's CUDA tensors in and out."""

import pytest
from support import assert_close

import tilewright as tw

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.parametrize("gpu", ["cuda"], indirect=True)


def network():
    torch.manual_seed(0)
    return (
        torch.nn.Sequential(torch.nn.Linear(64, 96), torch.nn.ReLU(), torch.nn.Linear(96, 8))
        .eval()
        .cuda()
    )


def close(result, expected):
    assert_close([result.cpu().numpy()], [expected.detach().cpu().numpy()])


def test_tensors_pass_with_no_copy(gpu):
    net, x = network(), torch.randn(16, 64, device="cuda")
    model = tw.compile(net, example_inputs=(x,), target=gpu)
    result = model(x)
    assert torch.from_dlpack(result).data_ptr() == result.address
    close(torch.from_dlpack(result), net(x))
    out = torch.zeros(16, 8, device="cuda")
    model.run({model.inputs[0].name: x.T.contiguous().T}, out={model.outputs[0].name: out})
    close(out, net(x))


def test_work_is_ordered_with_the_callers_stream(gpu):
    net, x = network(), torch.zeros(16, 64, device="cuda")
    model, values = tw.compile(net, example_inputs=(x,), target=gpu), torch.randn(8, 16, 64).cuda()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        results = []
        for value in values:
            torch.cuda._sleep(10_000_000)
            x.copy_(value)
            shared = torch.from_dlpack(model(x))
            # The result is dropped, and its memory is free, before this copy has run.
            torch.cuda._sleep(10_000_000)
            results.append(shared.clone())
            del shared
            model(values[0].cpu().numpy() * 0)
    torch.cuda.synchronize()
    close(torch.stack(results), net(values))


def test_torch_compile_follows_its_tensors(gpu):
    from tilewright.torch_backend import backend

    net, x = network(), torch.randn(16, 64, device="cuda")
    with torch.no_grad():
        result = torch.compile(net, backend=backend)(x)
    assert result.is_cuda
    close(result, net(x))
