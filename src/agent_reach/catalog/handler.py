"""Holds a tool's code, and imports and inspects it only when it is first needed."""

import hashlib
import importlib
import importlib.util
import inspect
import re
import sys
from collections.abc import Callable, Mapping
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from agent_reach import forks
from agent_reach.catalog.schema import Schema
from agent_reach.errors import DefinitionError

if TYPE_CHECKING:
    from agent_reach.catalog.dependencies import ProviderGraph
    from agent_reach.catalog.signature import Signature

_REFERENCE = re.compile(r"[\w.]+:[\w.]+")


class Handler:
    """A tool's code: a function, or a `module:function` reference that is looked for in `folder` first.

    `signature` is given if the tool's schema was derived from the function. Otherwise `load` reads it. From then
    on, `providers` is set if the function has dependencies. `value_schema` is set if the JSON that a program gets
    may differ from `output_schema`, and returns the schema of that JSON.
    """

    # `RemoteHandler` sets and explains these.
    is_remote = False
    source = ""
    place = ""
    path = ""
    listed: Mapping[str, Any] | None = None

    runs_in_programs = True

    def __init__(
        self,
        code: Callable[..., Any] | str,
        *,
        folder: Path | None = None,
        signature: "Signature | None" = None,
        output_schema: Schema | None = None,
    ) -> None:
        if not (_REFERENCE.fullmatch(code) if isinstance(code, str) else callable(code)):
            raise DefinitionError(f"A handler is a function or 'module:function', not {code!r}.")
        self.code = code
        self.output_schema = output_schema
        self.value_schema: Callable[[], Schema | None] | None = None
        self.schema_is_derived = signature is not None
        self.registered_at: tuple[str, int] | None = None  # the module and line, if `register` ran at its top level
        self._folder = folder
        self.providers = _providers_of(signature)
        self.signature = signature
        self._loading = forks.Lock()

    @property
    def reference(self) -> str | None:
        """The code as `module:function`, or None if that would not be enough to find it again."""
        if isinstance(self.code, str):
            return self.code
        if not inspect.isfunction(self.code) or "<" in self.code.__qualname__:
            return None
        module = self.code.__module__
        file = Path(getattr(sys.modules.get(module), "__file__", None) or "")
        return f"{file.stem if module in (private_name(file), '__main__') else module}:{self.code.__qualname__}"

    def load(self) -> "Signature":
        """Return the function's signature, importing the function first if need be."""
        if self.signature is None:
            from agent_reach.catalog.signature import Signature

            with self._loading:
                function = self._import(self.code) if isinstance(self.code, str) else self.code
                signature = Signature(function, lenient=True)
                self.providers = _providers_of(signature)  # first, since a signature says that all is loaded
                self.signature = signature
        return self.signature

    def _import(self, reference: str) -> Any:
        module_name, _, attribute = reference.partition(":")
        return reduce(getattr, attribute.split("."), self._import_module(module_name))

    def _import_module(self, name: str) -> ModuleType:
        if self._folder is not None:
            make_importable(self._folder)
            beside = self._folder / f"{name}.py"
            if beside.is_file() and not _imports_as(name, beside):
                return sys.modules.get(private_name(beside)) or run_file(beside)
        return importlib.import_module(name)


def make_importable(folder: Path) -> None:
    """Append `folder` to `sys.path`, unless it is there already."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def private_name(path: Path) -> str:
    """Return a module name for a file that cannot clash with that of another file with the same stem."""
    return f"{path.stem.replace('.', '_')}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"


def run_file(path: Path) -> ModuleType:
    """Run a Python file as a new module."""
    module = ModuleType(private_name(path))
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # dataclasses and pydantic look annotations up here
    try:
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    except BaseException:
        del sys.modules[module.__name__]
        raise
    return module


def _providers_of(signature: "Signature | None") -> "ProviderGraph | None":
    if signature is None or not signature.dependencies:
        return None
    from agent_reach.catalog.dependencies import ProviderGraph

    return ProviderGraph(signature)


def _imports_as(name: str, path: Path) -> bool:
    spec = importlib.util.find_spec(name)
    return spec is not None and spec.origin is not None and Path(spec.origin).resolve() == path
