import numpy as np
import onnx
import pytest
from support import Net

from tilewright.bench.tolerance import FAST_TOLERANCE, allowed_error


def test_a_model_that_magnifies_rounding_is_allowed_the_error_of_float16(tmp_path):
    net, path = Net(), tmp_path / "model.onnx"
    weights = net.random(64, 8)
    x = net.input([4, 64])
    onnx.save(net.model(net.Sin(net.Mul(net.MatMul(x, weights), 20.0))), path)
    feed = net.feed()
    exact, rounded = (
        np.sin(20 * (feed[x].astype(dtype).astype("f8") @ weights.astype(dtype).astype("f8")))
        for dtype in ("float32", "float16")
    )
    expected = np.linalg.norm(rounded - exact) / np.linalg.norm(exact)
    assert allowed_error("fast", 0.01, path, feed) == pytest.approx(expected, rel=0.02)
    assert allowed_error("fast", 1e-3, path, feed) == FAST_TOLERANCE
    assert allowed_error("float32", 0.01, path, feed) == 1e-4
