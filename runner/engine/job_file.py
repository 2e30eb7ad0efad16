"""Reading a job: a built-in name, a TOML file or a function."""

import json
import tomllib
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path
from typing import Any

from ..errors import UsageError, unknown_name
from ..references import anchor
from .job import JobFunction
from .options import Options
from .settings import PARAMETERS
from .structured import reference_to

_TEMPLATE_JOB = "nightmill.prompts:template"
_TEMPLATE_KEYS = ("prompt", "system", "schema")
_TABLES = ("settings", "parameters", "vary", "columns")
# A job file may come from anyone, so it cannot ask for a key.
_OPTIONS = set(Options.__struct_fields__) - {"api_key_env"}


@dataclass
class JobFile:
    name: str
    run: str
    function: JobFunction | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    parameters: dict[str, Any] = field(default_factory=dict)
    vary: dict[str, Any] = field(default_factory=dict)
    columns: dict[str, str] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)


def built_in_jobs() -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(str(files("nightmill.jobs"))).glob("*.toml"))}


def read_job(job: str | Path | JobFunction) -> JobFile:
    if callable(job):
        name = getattr(job, "__qualname__", type(job).__name__)
        return JobFile(name.rpartition(".")[2], f"{job.__module__}:{name}", job)
    built_in = built_in_jobs()
    if str(job) in built_in:
        return _read_file(built_in[str(job)])
    if Path(job).is_file() or Path(job).suffix == ".toml":
        return _read_file(Path(job))
    raise UsageError(f"{unknown_name('job', str(job), built_in)} A job is a built-in name or a TOML file.")


def _read_file(path: Path) -> JobFile:
    try:
        return _from_table(path, tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except (OSError, ValueError, UsageError) as error:
        raise UsageError(f"{path}: {error}") from None


def _from_table(path: Path, table: dict[str, Any]) -> JobFile:
    known = {"run", "description", *_TEMPLATE_KEYS, *_TABLES, *_OPTIONS}
    for key, value in table.items():
        if key in PARAMETERS:
            raise UsageError(f"{key} belongs under [parameters].")
        if key not in known:
            raise UsageError(unknown_name("key", key, known))
        if key in _TABLES and not isinstance(value, dict):
            raise UsageError(f"{key} must be a table: [{key}].")
    if "run" not in table and "prompt" not in table:
        raise UsageError('A job needs prompt = "..." or run = "steps.py:function".')
    settings = {key: table[key] for key in _TEMPLATE_KEYS if key in table} | table.get("settings", {})
    options = {key: table[key] for key in _OPTIONS & table.keys()}
    if "cache" in options:
        options["cache"] = path.parent / Path(str(options["cache"])).expanduser()
    return JobFile(
        path.stem,
        anchor(str(table.get("run", _TEMPLATE_JOB)), path.parent),
        None,
        with_schema_read(settings, path.parent),
        table.get("parameters", {}),
        table.get("vary", {}),
        table.get("columns", {}),
        options,
    )


def with_schema_read(settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    """A schema file's content takes the place of its name, so that the run does not depend on the file."""
    schema = settings.get("schema")
    if isinstance(schema, type):
        return {**settings, "schema": reference_to(schema)}
    if not isinstance(schema, str | Path):
        return settings
    if not str(schema).endswith(".json"):
        return {**settings, "schema": anchor(str(schema), folder)}
    try:
        return {**settings, "schema": json.loads((folder / schema).read_bytes())}
    except (OSError, ValueError) as error:
        raise UsageError(f"The schema {schema} cannot be read: {error}") from None
