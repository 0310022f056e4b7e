"""NVIDIA's TensorRT, or TensorRT for RTX, which also builds engines where there is no GPU."""

import functools
import importlib
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from tilewright.errors import Error
from tilewright.runtime.devices import Device, device, driver_for
from tilewright.runtime.engines.engine import Engine
from tilewright.runtime.gpu.arrays import placed
from tilewright.runtime.program import ONNX_FILE, Program
from tilewright.runtime.runners import Tensor

_RTX = "tensorrt_rtx"
_MOST_MESSAGES = 5
# It wants this of the addresses that it is given.
_ALIGNMENT = 256


class _Library:
    def __init__(self, name: str) -> None:
        self.trt, self.messages = importlib.import_module(name), list[str]()
        # An engine loads only in the release that built it.
        self.engine_file = f"{name}-{self.trt.__version__}.engine"
        self.is_rtx = name == _RTX
        trt, messages = self.trt, self.messages

        class Logger(trt.ILogger):  # type: ignore[misc,name-defined]
            def __init__(self) -> None:
                trt.ILogger.__init__(self)

            def log(self, severity: Any, msg: str) -> None:
                if int(severity) <= int(trt.ILogger.Severity.ERROR):
                    messages[:] = [*messages, msg][-_MOST_MESSAGES:]

        self.logger = Logger()

    def failure(self, what: str) -> Error:
        reasons, self.messages[:] = "; ".join(self.messages), []
        return Error(f"TensorRT cannot {what}: {reasons or 'it gives no reason'}")

    @functools.cached_property
    def builder(self) -> Any:
        return self.trt.Builder(self.logger)

    def parsed(self, model: bytes) -> tuple[Any, Any, str | None]:
        """The network, the parser that holds its weights, and what is wrong with it."""
        # Types then come from the model alone. Where that is the only mode, the flag may be gone.
        flag = getattr(self.trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)
        network = self.builder.create_network(0 if flag is None else 1 << int(flag))
        parser = self.trt.OnnxParser(network, self.logger)
        if parser.parse(model):
            return network, parser, None
        self.messages.clear()
        return (
            network,
            parser,
            "; ".join(parser.get_error(k).desc() for k in range(parser.num_errors)),
        )


@functools.cache
def _library() -> _Library:
    """Plain TensorRT needs a GPU even to build."""
    for name in ["tensorrt"] * device("cuda").exist + [_RTX]:
        with suppress(ImportError):
            return _Library(name)
    raise Error(
        "TensorRT is not installed; run `pip install tensorrt-rtx`, or on a machine with a GPU"
        " `pip install tensorrt`"
    )


# A builder serves one thread at a time.
_building = threading.Lock()


class TensorRt(Engine):
    takes_symbolic_sizes, takes_only_signed_bytes = False, True

    def __init__(self, program: Program, threads: int) -> None:
        super().__init__(program, threads)
        self._engines: dict[Device, tuple[Any, Any, list[Any]]] = {}
        self._lock = threading.Lock()

    @classmethod
    def can_run(cls) -> bool:
        with suppress(Error):
            return device("cuda").exist and bool(_library())
        return False

    @classmethod
    def refusal(cls, model: bytes) -> str | None:
        with _building:
            return _library().parsed(model)[2]

    @classmethod
    def build(cls, model: bytes, options: Mapping[str, Any]) -> dict[str, bytes]:
        library = _library()
        with _building:
            network, _parser, problem = library.parsed(model)
            if problem:
                raise Error(f"TensorRT cannot read the model: {problem}")
            config = library.builder.create_builder_config()
            if options["precision"] != "fast":
                config.clear_flag(library.trt.BuilderFlag.TF32)
            if library.is_rtx and options["capability"] < 80:
                # Left alone, it builds for every later generation.
                config.num_compute_capabilities = 1
                config.set_compute_capability(library.trt.ComputeCapability.SM75, 0)
            if (engine := library.builder.build_serialized_network(network, config)) is None:
                raise library.failure("build an engine")
            return {library.engine_file: bytes(engine)}

    def _loaded(self, gpu: Device) -> tuple[Any, list[Any]]:
        """The engine, and its idle contexts. One for another release or card is built again."""
        library, files = _library(), self.program.files
        with self._lock:
            if gpu not in self._engines:
                runtime, stored = (
                    library.trt.Runtime(library.logger),
                    files.get(library.engine_file),
                )
                engine = stored and runtime.deserialize_cuda_engine(stored)
                if not engine:
                    options = {
                        **(self.manifest.engine or {}),
                        "capability": driver_for(gpu).capability,
                    }
                    built = self.build(bytes(files[ONNX_FILE]), options)[library.engine_file]
                    if not (engine := runtime.deserialize_cuda_engine(built)):
                        raise library.failure(f"load an engine on {gpu}")
                # The runtime must outlive its engines.
                self._engines[gpu] = runtime, engine, []
        return self._engines[gpu][1:]

    def compute(self, inputs: Sequence[Tensor], out: Mapping[int, Tensor]) -> list[Tensor]:
        gpu = self.device_for(inputs)
        driver: Any = driver_for(gpu)
        tensors = [placed(x, gpu, _ALIGNMENT) for x in inputs]
        results = [
            self.output_on(gpu, tuple(map(int, x.shape)), x.dtype, out.get(k), tensors, _ALIGNMENT)
            for k, x in enumerate(self.manifest.outputs)
        ]
        specs = [*self.manifest.inputs, *self.manifest.outputs]
        with driver:
            engine, idle = self._loaded(gpu)
            try:
                context = idle.pop()
            except IndexError:
                context = engine.create_execution_context()
            pairs = zip(specs, tensors + results, strict=True)
            if not (
                context
                and all(context.set_tensor_address(spec.name, x.address) for spec, x in pairs)
                and context.execute_async_v3(int(driver.stream))
            ):
                raise _library().failure("run an engine")
            driver.finish()
        idle.append(context)
        return list(results)
