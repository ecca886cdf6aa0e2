"""Loading the user's own code from exactly the text that was hashed."""

import ast
import builtins
import functools
import importlib
import importlib.util
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common.errors import InputError, unknown
from common.inputs import code_digest, digest_of, live_digest, once

OWN_PACKAGES = {"common", "dl", "fl", "study"}


def is_reference(name: str) -> bool:
    """Whether a name is `file.py:object` or `package.module.object`."""
    return ":" in name or "." in name


def load(reference: str | Callable[..., Any]) -> tuple[Callable[..., Any], str]:
    """The object that a reference names, and a digest of its source."""
    if callable(reference):
        return reference, live_digest(reference)
    where, _, attribute = reference.rpartition(":" if ":" in reference else ".")
    if reference.endswith(".py"):
        raise InputError(f"Name the function or class too, as in {reference}:my_function.")
    try:
        if where.endswith(".py"):
            module, digest = _run_file(Path(where))
        else:
            digest, module = _imported_digest(where), importlib.import_module(where)
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"Cannot load {reference}: {type(error).__name__}: {error}") from error
    if not callable(target := getattr(module, attribute, None)):
        public = (name for name, item in vars(module).items() if callable(item) and name[0] != "_")
        raise unknown(f"function or class in {where}:", attribute, public)
    return target, digest


@dataclass(frozen=True)
class _Sources:
    """A module, and those under the same folder that it imports, directly or not."""

    files: Mapping[str, tuple[Path, bytes]]
    """By dotted name."""
    others: Sequence[str]
    """What they import from elsewhere."""

    @functools.cached_property
    def digest(self) -> str:
        return code_digest(self.files[name][1] for name in sorted(self.files))

    def has(self, name: str) -> bool:
        return any(f"{known}.".startswith(f"{name}.") for known in self.files)


def _run_file(path: Path) -> tuple[types.ModuleType, str]:
    def read() -> _Sources:
        if not path.is_file():
            raise InputError(f"There is no plug-in file {path}. Give its path from this folder.")
        return _read_sources(path.resolve().parent, "__plugin__", path.resolve())

    sources = once(("plug-in", path.absolute()), read)
    mine = [name for name in sources.others if _user_s_root(name)]
    digest = digest_of([sources.digest, *map(_imported_digest, mine)])
    package = f"plugin_{digest_of([repr(sources.files)])}"
    return _Importer(sources, package).module("__plugin__"), digest


class _Importer:
    """Gives a plug-in's files a package of their own, so that no two plug-ins share a helper."""

    def __init__(self, sources: _Sources, package: str) -> None:
        self._sources, self._package = sources, package

    def module(self, name: str) -> types.ModuleType:
        full_name = f"{self._package}.{name}".rstrip(".")
        parent, _, leaf = name.rpartition(".")
        owner = self.module(parent) if name else None
        if full_name not in sys.modules:
            module = sys.modules[full_name] = types.ModuleType(full_name)
            if name in self._sources.files:
                self._run(module, *self._sources.files[name])
            if owner:
                setattr(owner, leaf, module)
        return sys.modules[full_name]

    def __call__(
        self, name: str, scope: Any = None, _: Any = None, wanted: Any = (), level: int = 0
    ) -> types.ModuleType:
        """Stands in for `__import__`, also where a function imports long after loading."""
        if level:
            name = importlib.util.resolve_name("." * level + name, scope["__package__"])
            name = name.removeprefix(self._package).lstrip(".")
        elif not self._sources.has(name.partition(".")[0]):
            return builtins.__import__(name, scope, None, wanted)
        if name and not self._sources.has(name):
            raise ModuleNotFoundError(f"No module named '{name}'")
        module = self.module(name)
        for item in wanted or ():
            if self._sources.has(inner := f"{name}.{item}".lstrip(".")):
                self.module(inner)
        return module if wanted else self.module(name.partition(".")[0])

    def _run(self, module: types.ModuleType, file: Path, text: bytes) -> None:
        name = module.__name__
        module.__file__ = str(file)
        module.__package__ = name if file.stem == "__init__" else name.rpartition(".")[0]
        module.__builtins__ = vars(builtins) | {"__import__": self}  # type: ignore[attr-defined]
        try:
            exec(compile(text, file, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise


@functools.cache
def _imported_digest(name: str) -> str:
    """Python does not load a module again after an edit, so neither does this hash it again."""
    if root := _user_s_root(name):
        return _read_sources(root, name).digest
    spec = importlib.util.find_spec(name.partition(".")[0])
    if spec is None or spec.origin is None or not spec.has_location:
        return ""
    origin = Path(spec.origin)
    files = sorted(origin.parent.rglob("*.py")) if spec.submodule_search_locations else [origin]
    return digest_of(file.read_bytes() for file in files)


def _user_s_root(name: str) -> Path | None:
    """The folder that a module is imported from, unless it is an installed library."""
    top = name.partition(".")[0]
    if top in sys.stdlib_module_names | OWN_PACKAGES:
        return None
    try:
        spec = importlib.util.find_spec(top)
    except ValueError:  # a module that was made, not imported
        return None
    place = spec and next(iter(spec.submodule_search_locations or [spec.origin or ""]))
    installed = not place or {"site-packages", "dist-packages"} & set(Path(place).parts)
    return None if installed else Path(str(place)).parent


def _read_sources(root: Path, first: str, first_file: Path | None = None) -> _Sources:
    files: dict[str, tuple[Path, bytes]] = {}
    waiting, seen = [first], set()
    while waiting:
        if (name := waiting.pop()) in seen or not name:
            continue
        seen.add(name)
        place = root.joinpath(*name.split("."))
        options = [place / "__init__.py", place.with_suffix(".py")]
        file = (name == first and first_file) or next((it for it in options if it.is_file()), None)
        waiting.append(name.rpartition(".")[0])
        if file:
            files[name] = file, file.read_bytes()
            package = name if file.stem == "__init__" else name.rpartition(".")[0]
            waiting += _imports_in(ast.parse(files[name][1], file), package)
    tops = {name.partition(".")[0] for name in files}
    return _Sources(files, sorted(name for name in seen if name.partition(".")[0] not in tops))


def _imports_in(tree: ast.AST, package: str) -> Iterator[str]:
    """Every dotted name that may be a module of the user's."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            parts = package.split(".") if package else []
            level = getattr(node, "level", 0)
            base = parts[: len(parts) + 1 - level] if level else []
            for alias in node.names:
                name = ".".join(filter(None, [*base, getattr(node, "module", None), alias.name]))
                if level or name.partition(".")[0] not in sys.stdlib_module_names | OWN_PACKAGES:
                    yield name
