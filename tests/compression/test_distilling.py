"""Training the student against the original."""

import numpy as np
import pytest

import tilewright as tw

torch = pytest.importorskip("torch")
nn = torch.nn


def teacher():
    torch.manual_seed(0)
    convs = nn.Conv2d(2, 48, 3, padding=1), nn.BatchNorm2d(48), nn.ReLU(), nn.MaxPool2d(2)
    net = nn.Sequential(*convs, nn.Flatten(), nn.Linear(48 * 4, 48), nn.GELU(), nn.Linear(48, 5))
    x = (torch.randn(400, 3) @ torch.randn(3, 32)).reshape(400, 2, 4, 4)
    return net.eval(), x


def test_it_wins_back_what_pruning_lost_and_its_weights_are_kept(tmp_path):
    net, x = teacher()
    before = [p.clone() for p in net.parameters()]
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, torch.zeros(400)), 64)
    options = {"example_inputs": x[:1], "prune": 0.7, "max_error": None}
    pruned = tw.compress(net, loader, **options)
    options |= {"distill": True, "plan": tmp_path / "plan.json"}
    with torch.no_grad():
        distilled = tw.compress(net, loader, **options)
    assert distilled.report.error < pruned.report.error / 2
    np.testing.assert_array_equal(tw.compress(net, x[:3], **options)(x[:1]), distilled(x[:1]))
    assert all(map(torch.equal, before, net.parameters()))


@pytest.mark.parametrize("scheme", ["int8", "int4-weights"])
def test_it_trains_through_rounding(scheme):
    net, x = teacher()
    options = {"example_inputs": x[:1], "quantize": scheme, "max_error": None}
    plain, trained = (tw.compress(net, x, distill=n, **options).report for n in (0, 3))
    first, last = trained.distillation_losses
    # Torch simulates the arithmetic that is compiled.
    assert first**0.5 == pytest.approx(plain.error, rel=0.3)
    assert last <= first and trained.error < 1.1 * plain.error
