"""A hash of the user's code in a job: its function, its schemas, and the helpers that they import."""

import inspect
from contextlib import suppress
from pathlib import Path

from ..references import own_modules
from ..store.keys import digest
from .declaration import JobFunction
from .spec import Spec
from .trust import code_references

_SEPARATOR = "-"


def code_digest(spec: Spec, function: JobFunction) -> str:
    """The hash of the function's own source and, if the job has further code, the hash of that after it."""
    home = spec.run.rpartition(":")[0]
    homes = {reference.rpartition(":")[0] for reference in code_references(spec)}
    files = {file for one in homes for file in own_modules(one).values()} - {Path(home)}
    contents = sorted(digest(file.read_bytes()) for file in files)
    own = "" if is_built_in(spec) else _source_digest(home, function)
    return f"{own}{_SEPARATOR}{digest(contents)}" if contents else own


def is_built_in(spec: Spec) -> bool:
    """Such a job's source changes with each release, so it tells nothing. Earlier releases hashed it too."""
    return spec.run.startswith("nightmill.")


def source_part(code: str) -> str:
    """The part of a code digest that covers the function's own source, which every release has recorded."""
    return code.partition(_SEPARATOR)[0]


def same_code(one: Spec, other: Spec) -> bool:
    """Whether two runs of one job had the same code, as far as both have recorded it."""
    first, second = one.code_digest.split(_SEPARATOR), other.code_digest.split(_SEPARATOR)
    parts = list(zip(first, second, strict=False))
    if is_built_in(one):
        parts = parts[1:]
    return all(left == right for left, right in parts)


def _source_digest(home: str, function: JobFunction) -> str:
    with suppress(OSError, TypeError):
        return digest(Path(home).read_text("utf-8") if home.endswith(".py") else inspect.getsource(function))
    return ""
