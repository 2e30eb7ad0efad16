"""Names of Python objects in job files: `steps.py:review` and `package.module:function`."""

import ast
import importlib
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import reduce
from importlib.util import cache_from_source, find_spec, resolve_name
from pathlib import Path
from types import ModuleType
from typing import Any

from .errors import UsageError, unknown_name
from .plugins import note_loaded

JOB_FILE_PREFIX = "nightmill_job_"
_LIBRARY_FOLDERS = {"site-packages", "dist-packages"}

_last_read: dict[Path, bytes] = {}  # each of the user's modules, as it was when a job last used it
_used_together: set[frozenset[str]] = set()  # the names of the modules behind each reference


def anchor(reference: str, folder: Path) -> str:
    """The reference with its file, if it names one, made absolute from `folder`."""
    home, _, name = reference.rpartition(":")
    return f"{(folder / home).resolve()}:{name}" if home.endswith(".py") else reference


def load_reference(reference: str) -> Any:
    """Load the object from its files as they are now, even if this process has loaded them before."""
    home, _, name = reference.rpartition(":")
    if not home or not name:
        raise UsageError(f"{reference!r} should look like steps.py:review or package.module:function.")
    note_loaded(reference)
    try:
        _forget_stale(modules := own_modules(home))
        module = _run_file(Path(home), modules) if home.endswith(".py") else importlib.import_module(home)
    except Exception as error:
        raise UsageError(f"Cannot load {home}: {type(error).__name__}: {error}") from error
    try:
        return reduce(getattr, name.split("."), module)
    except AttributeError:
        public = (found for found in vars(module) if not found.startswith("_"))
        raise UsageError(f"{home}: {unknown_name('name', name, public)}") from None


def own_modules(home: str) -> dict[str, Path]:
    """By name, a user's file or module and all modules beside it that it imports, directly or not."""
    found: dict[str, Path] = {}
    if home.endswith(".py"):
        root = Path(home).parent
        found[JOB_FILE_PREFIX + Path(home).stem] = Path(home)
        waiting = list(_imports(Path(home), ""))
    elif places := _own_places(home.partition(".")[0]):
        root, waiting = places[0], [home]
    else:
        return {}
    while waiting:
        if not (name := waiting.pop()) or name in found:
            continue
        waiting.append(parent := name.rpartition(".")[0])
        path = root.joinpath(*name.split("."))
        for file, package in ((path / "__init__.py", name), (path.with_suffix(".py"), parent)):
            if file.is_file() and _own_places(name.partition(".")[0]) is not None:
                found[name] = file
                waiting += _imports(file, package)
                break
    return found


def is_installed(path: Path) -> bool:
    """Whether a path belongs to an installed library, and not to the user's own code."""
    return not _LIBRARY_FOLDERS.isdisjoint(path.parts)


def _own_places(package: str) -> list[Path] | None:
    """The folders from which Python would now import a top-level name. None for a library."""
    if package in (*sys.stdlib_module_names, "__main__", __name__.partition(".")[0]):
        return None
    try:
        spec = find_spec(package)
    except (ValueError, ImportError):  # a module that was made in memory
        return None
    paths = [Path(place) for place in spec.submodule_search_locations or [spec.origin or ""]] if spec else []
    if any(map(is_installed, paths)):
        return None
    return [path.parent.resolve() for path in paths]


def _imports(file: Path, package: str) -> Iterator[str]:
    """What the file may import, also inside its functions. In `from a import b`, `a.b` may be a module."""
    with suppress(SyntaxError, OSError):  # which the import itself reports
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                with suppress(ImportError):  # a relative import outside a package
                    module = resolve_name("." * node.level + (node.module or ""), package)
                    yield from (f"{module}.{alias.name}" for alias in node.names)


def _forget_stale(modules: dict[str, Path]) -> None:
    """Have the modules imported anew if one was edited, or if another job's has the same name."""
    names = frozenset(name for name in modules if not name.startswith(JOB_FILE_PREFIX))
    _used_together.add(names)
    is_stale = False
    for name in names:
        file = modules[name]
        before = _last_read.get(file)
        _last_read[file] = file.read_bytes()
        if before != _last_read[file]:
            with suppress(OSError):  # cached bytecode would miss an edit made within the same second
                Path(cache_from_source(file)).unlink()
        loaded = getattr(sys.modules.get(name), "__file__", None) or file
        is_stale |= before not in (None, _last_read[file]) or Path(loaded).resolve() != file.resolve()
    if is_stale:
        # A module holds what it has imported, so all that may have imported a stale one go with it.
        for name in set().union(*(group for group in _used_together if group & names)):
            parent, _, attribute = name.rpartition(".")
            sys.modules.pop(name, None)
            if parent in sys.modules:
                vars(sys.modules[parent]).pop(attribute, None)
    if modules:
        importlib.invalidate_caches()


def _run_file(path: Path, modules: dict[str, Path]) -> ModuleType:
    # Compiled afresh: cached bytecode would miss an edit made within the same second.
    code = compile(path.read_bytes(), path, "exec")
    module = ModuleType(JOB_FILE_PREFIX + path.stem)
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    # Last, so that a file beside the job hides no library, unless another folder has a helper's name.
    folder = path.parent
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    helpers = (_own_places(name.partition(".")[0]) for name in modules)
    if any(places and places[0] != folder.resolve() for places in helpers):
        sys.path.remove(str(folder))
        sys.path.insert(0, str(folder))
    exec(code, vars(module))
    return module
