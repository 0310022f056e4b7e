"""What `run --check` prints."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tilewright.bench.peers import Feed
from tilewright.bench.tolerance import allowed_error
from tilewright.errors import Error
from tilewright.inspecting.checking import Checker
from tilewright.runtime.context import Array
from tilewright.runtime.model import Model


def check(
    path: Path,
    feed: Feed,
    results: Mapping[str, Array],
    precision: str,
    compile: Callable[[Any], Model],
) -> None:
    checker = Checker(path, feed, compile)
    output, error = max(checker.errors(results).items(), key=lambda item: item[1])
    if error <= (allowed := allowed_error(precision, error, path, feed)):
        print(f"It agrees with ONNX Runtime within {error:.1e} (relative L2).")
        return
    text = f"{output!r} differs from ONNX Runtime's by {error:.1e}, which is over {allowed:.1e}"
    if first := checker.first_difference(output, error, allowed):
        name = f" {first.node.name!r}" * bool(first.node.name)
        text += f"; the first to differ is the {first.node.op_type} node{name}"
        text += f", whose output {first.value!r} is off by {first.error:.1e}"
    raise Error(text)
