"""Names of Python objects in job files: `steps.py:review` and `package.module:function`."""

import importlib
import sys
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from .errors import UsageError, unknown_name

JOB_FILE_PREFIX = "nightmill_job_"


def anchor(reference: str, folder: Path) -> str:
    """The reference with its file, if it names one, made absolute from `folder`."""
    home, _, name = reference.rpartition(":")
    return f"{(folder / home).resolve()}:{name}" if home.endswith(".py") else reference


def load_reference(reference: str) -> Any:
    home, _, name = reference.rpartition(":")
    if not home or not name:
        raise UsageError(f"{reference!r} should look like steps.py:review or package.module:function.")
    try:
        module = _run_file(Path(home)) if home.endswith(".py") else importlib.import_module(home)
    except Exception as error:
        raise UsageError(f"Cannot load {home}: {type(error).__name__}: {error}") from error
    try:
        return reduce(getattr, name.split("."), module)
    except AttributeError:
        public = (found for found in vars(module) if not found.startswith("_"))
        raise UsageError(f"{home}: {unknown_name('name', name, public)}") from None


def _run_file(path: Path) -> ModuleType:
    # Compiled afresh: cached bytecode would miss an edit made within the same second.
    code = compile(path.read_bytes(), path, "exec")
    module = ModuleType(JOB_FILE_PREFIX + path.stem)
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    exec(code, vars(module))
    return module
