"""What every built thing is: named functions, which can be timed."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

from tilewright.errors import Error
from tilewright.runtime.devices import Device


class BenchmarkResult:
    """Each of `results` is the mean of one repeat, in seconds."""

    def __init__(self, results: Sequence[float]) -> None:
        self.results = tuple(results)
        self.mean, self.median = statistics.fmean(results), statistics.median(results)
        self.min, self.max, self.std = min(results), max(results), statistics.pstdev(results)

    def __repr__(self) -> str:
        names = ("mean", "median", "max", "min", "std")
        header = "".join(f"{name + ' (ms)':>13}" for name in names)
        row = "".join(f"{getattr(self, name) * 1e3:13.4f}" for name in names)
        return f"Execution time summary:\n{header}\n{row}"


class Module:
    entry_name = "main"
    imported_modules: tuple["Module", ...] = ()

    def functions(self) -> dict[str, Callable[..., Any]]:
        return {}

    def get_function(self, name: str, query_imports: bool = False) -> Callable[..., Any]:
        functions = self.functions()
        if name not in functions:
            raise Error(f"the module has no function {name!r}; it has {list(functions)}")
        return functions[name]

    __getitem__ = get_function

    def __call__(self, *args: Any) -> Any:
        return self[self.entry_name](*args)

    def time_evaluator(
        self,
        func_name: str,
        dev: Device,
        number: int = 10,
        repeat: int = 1,
        min_repeat_ms: float = 0,
        cooldown_interval_ms: float = 0,
        **hints: Any,
    ) -> Callable[..., BenchmarkResult]:
        """After one warm-up call, times `repeat` runs of `number` calls, or of `min_repeat_ms`."""
        dev.require()
        if number < 1 or repeat < 1:
            raise Error("number and repeat must be at least 1")
        function = self[func_name]

        def evaluate(*args: Any) -> BenchmarkResult:
            function(*args)
            results, calls = list[float](), number
            while len(results) < repeat:
                start = time.perf_counter()
                for _ in range(calls):
                    function(*args)
                seconds = time.perf_counter() - start
                if seconds * 1e3 < min_repeat_ms:
                    calls = math.ceil(calls * max(min_repeat_ms / (seconds * 1e3), 1.5))
                else:
                    results.append(seconds / calls)
                    time.sleep(cooldown_interval_ms / 1e3)
            return BenchmarkResult(results)

        return evaluate
