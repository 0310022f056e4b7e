"""Turns the table of names into modules, and explains the names that are not in it."""

import functools
import importlib.abc
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from tilewright.errors import Error

_PACKAGE = "tilewright.tvm"
_OWN_FILES = (
    "names",
    "namespace",
    "front",
    "targets",
    "testing_tools",
    "workloads",
    "meta_schedule_front",
    "autotvm_front",
    "torch_models",
    "msc_config",
    "msc_front",
    "msc_info",
    "msc_workspace",
)
_modules: dict[str, ModuleType] = {}


class MissingName(Error, AttributeError):
    pass


class MissingModule(Error, ImportError):
    pass


def _lack(path: str) -> str:
    return f"Tilewright does not have TVM's `{path}`; docs/tvm.md lists what it has"


def _missing_attribute(module: str, name: str) -> Any:
    raise MissingName(_lack(".".join(filter(None, ("tvm", module, name)))))


class _Explainer(importlib.abc.MetaPathFinder):
    """Everything that exists is already imported, so whatever reaches here is lacking."""

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> None:
        is_installed = sys.modules.get("tvm") is _modules[""]
        for prefix in (f"{_PACKAGE}.", *["tvm."] * is_installed):
            if fullname.startswith(prefix) and fullname.removeprefix(prefix) not in _OWN_FILES:
                raise MissingModule(_lack(f"tvm.{fullname.removeprefix(prefix)}"))


def populate(root: ModuleType, table: Mapping[str, Mapping[str, Any]]) -> None:
    _modules[""] = root
    for path in sorted(table):
        module = _modules.setdefault(path, ModuleType(f"{_PACKAGE}.{path}"))
        vars(module).setdefault("__path__", [])
        vars(module).update(table[path], __getattr__=functools.partial(_missing_attribute, path))
        sys.modules[module.__name__] = module
        parent, _, name = path.rpartition(".")
        if name:
            vars(_modules[parent]).setdefault(name, module)
    sys.meta_path.insert(0, _Explainer())


def install() -> None:
    """Makes `import tvm` give this package, in this process."""
    if sys.modules.get("tvm", _modules[""]) is not _modules[""]:
        raise Error("another `tvm` is already imported; call install() before importing it")
    sys.modules.update({f"tvm.{path}".rstrip("."): module for path, module in _modules.items()})
