"""TVM's target objects, and how they become the compiler's."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from tilewright import target as core
from tilewright.errors import Error
from tilewright.graph.devices import VirtualDevice
from tilewright.graph.passes.catalog import CompilationConfig
from tilewright.graph.passes.manager import PassContext
from tilewright.runtime import devices
from tilewright.target.targets import TAGS

# These choose only among TVM's own schedules and flags.
_IGNORED_OPTIONS = {"keys", "device", "model", "libs", "mattr", "mfloat-abi", "opt-level", "tag"}
_IGNORED_OPTIONS |= {"link-params", "system-lib", "fast-math", "mabi", "jit", "cl-opt"}
_IGNORED_OPTIONS |= {"texture_spatial_limit", "max_function_args", "l2_cache_size_bytes"}

_current: ContextVar[tuple[Target, ...]] = ContextVar("targets", default=())


@dataclass(frozen=True)
class TargetKind:
    name: str


class Target:
    def __init__(self, target: Any, host: Any = None) -> None:
        if isinstance(target, str) and target.lstrip().startswith("{"):
            try:
                target = json.loads(target)
            except ValueError as error:
                raise Error(f"the target {target!r} is not JSON: {error}") from None
        if isinstance(target, Mapping):
            host = host or target.get("host")
            options = {k: ",".join(v) if isinstance(v, list) else v for k, v in target.items()}
            flags = [
                f"-{key}={value}" for key, value in options.items() if key not in ("kind", "host")
            ]
            target = " ".join([target.get("kind", ""), *flags])
        host = host or getattr(target, "host", None)
        self.tag = str(target) if str(target) in TAGS else getattr(target, "tag", "")
        # An option's value follows either an equals sign or a space.
        text = re.sub(r"(\s-[\w-]+)\s+(?=\w)", r"\1=", TAGS.get(str(target), str(target)))
        kind, *flags = text.split() or [""]
        if "/" in kind:
            raise Error(f"unknown target tag {kind!r}; the tags are {list(TAGS)}")
        self.kind, self.host = TargetKind(kind), host and Target(host)
        self._device = devices.CPU if kind in core.INSTRUCTION_SETS else devices.device(kind)
        pairs = [flag.lstrip("-").partition("=")[::2] for flag in flags]
        self.attrs = {key: int(value) if value.isdecimal() else value for key, value in pairs}
        default_keys = "cpu" if self._device.is_cpu else f"{kind},gpu"
        self.keys = str(self.attrs.get("keys", default_keys)).split(",")

    def __getattr__(self, name: str) -> Any:
        if name in ("mcpu", "mtriple", "arch", "model") or name in vars(self).get("attrs", ()):
            return self.attrs.get(name, "")
        raise AttributeError(f"a target has no {name!r}")

    def with_host(self, host: Any = None) -> Target:
        return Target(self, host)

    def get_target_device_type(self) -> int:
        return self._device.device_type

    def for_compiler(self) -> core.Target:
        flags = [f"-{k}={v}" for k, v in self.attrs.items() if k not in _IGNORED_OPTIONS]
        return core.parse_target(
            " ".join(["llvm" if self.kind.name == "c" else self.kind.name, *flags])
        )

    @staticmethod
    def current(allow_none: bool = True) -> Target | None:
        if not _current.get() and not allow_none:
            raise Error("no target is given, and none is current")
        return _current.get()[-1] if _current.get() else None

    def __enter__(self) -> Target:
        _current.set((*_current.get(), self))
        return self

    def __exit__(self, *exception: object) -> None:
        _current.set(_current.get()[:-1])

    def __repr__(self) -> str:
        flags = (f"-{key}={value}".removesuffix("=") for key, value in self.attrs.items())
        return " ".join([self.kind.name, *flags])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Target) and (self.kind, self.attrs) == (other.kind, other.attrs)

    def __hash__(self) -> int:
        return hash(self.kind)


def compiler_targets(target: Any) -> list[core.Target]:
    """From a target, its text, a list or dict of them, or None for the current one.

    The default comes first. Of several it is the CPU's, unless the pass context names another.
    """
    is_by_device = isinstance(target, Mapping) and "kind" not in target
    listed = (
        list(target.values()) if is_by_device else target if isinstance(target, list) else [target]
    )
    found = [Target(each or Target.current() or "llvm").for_compiler() for each in listed]
    wanted = PassContext.current().config.get("relay.fallback_device_type", devices.CPU.device_type)
    return sorted(found, key=lambda each: each.device.device_type != int(wanted))


def compiler_target(target: Any) -> core.Target:
    return compiler_targets(target)[0]


def make_compilation_config(
    ctxt: PassContext, target: Any, target_host: Any = None
) -> CompilationConfig:
    targets = [Target(each) for each in (target if isinstance(target, list) else [target])]
    wanted = int(ctxt.config.get("relay.fallback_device_type", targets[0].get_target_device_type()))
    default = next((each for each in targets if each.get_target_device_type() == wanted), None)
    return CompilationConfig(VirtualDevice(devices.device(wanted), default), targets)
