"""Reading a job: a built-in name, a TOML file, a prompt template or a function."""

import json
import os
import re
import tomllib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from .. import plugins
from ..backends.registry import arguments_may_load_code
from ..errors import UsageError, unknown_name
from ..references import anchor
from ..store.location import is_address
from ..tables.confinement import is_inside
from .declaration import JobFunction
from .lists import list_file, read_list
from .named_backends import Table, config_path, read_backends
from .options import Options, flag_name, flags_of, given
from .parameters import PARAMETERS
from .schema import reference_to

_TEMPLATE_JOB = "nightmill.prompts:template"
_TEMPLATE_KEYS = (
    *("prompt", "system", "schema", "n", "attach", "examples"),
    *("reasoning", "allow_blank", "steps"),
)
_STEP_KEYS = ("when", "each", "split", "embed", "duplicates", "extract", "gather", "vote")
_TABLES = ("settings", "parameters", "vary", "columns")
# In TOML, a key below a table's header belongs to that table. These limits must never be lost that way.
_LIMITS = ("budget", "rpm", "tpm")


class JobFile(msgspec.Struct, frozen=True):
    """What a job says for itself. Its settings and request parameters are the option `settings`."""

    name: str
    run: str
    function: JobFunction | None = None
    options: Table = {}
    backends: dict[str, Table] = {}
    may_load_code: bool = True


def read_job(job: str | Path | JobFunction, *, trusted: bool = False) -> JobFile:
    if callable(job):
        name = getattr(job, "__qualname__", type(job).__name__)
        return JobFile(name.rpartition(".")[2], f"{job.__module__}:{name}", job)
    if isinstance(job, str) and _is_template(job):
        return JobFile("prompt", _TEMPLATE_JOB, options={"settings": {"prompt": job}})
    path = plugins.job_file(str(job)) or Path(job)
    if not (path.is_file() or path.suffix == ".toml"):
        raise UsageError(
            f"{unknown_name('job', str(job), plugins.job_names())} A job is a name, a TOML file or a prompt."
        )
    try:
        return _from_table(path, tomllib.loads(path.read_text(encoding="utf-8-sig")), trusted=trusted)
    except (OSError, ValueError, UsageError) as error:
        raise UsageError(f"{path}: {error}") from None


def _is_template(job: str) -> bool:
    is_file = job.endswith(".toml") or os.path.exists(job)  # noqa: PTH110 - Path's fails on a long text
    return not is_file and bool(re.search(r"[{\s]", job))


def _from_table(path: Path, table: Table, *, trusted: bool) -> JobFile:
    option_keys = {name for name, (_, flag) in flags_of(Options).items() if flag.in_files}
    _check_keys(table, {"run", "description", "backends", *_TEMPLATE_KEYS, *_TABLES, *option_keys})
    if not {"run", "prompt", "steps"} & (table.keys() | table.get("vary", {}).keys() - {"run"}):
        raise UsageError('A job needs prompt = "...", [[steps]] or run = "steps.py:function".')
    settings = {key: table[key] for key in _TEMPLATE_KEYS if key in table} | table.get("settings", {})
    if unknown := table.get("parameters", {}).keys() - PARAMETERS.keys() - settings.keys() - {"n"}:
        raise UsageError(f"[parameters]: {unknown_name('parameter', min(unknown), PARAMETERS)}")
    options = given({key: table[key] for key in option_keys & table.keys()})
    # A file with code of its own can reach anything anyway.
    confined = not trusted and str(table.get("run", _TEMPLATE_JOB)).startswith("nightmill.")
    settings = with_files_read(settings, path.parent, confined=confined)
    options["settings"] = settings | table.get("parameters", {})
    if "vary" in options:
        options["vary"] = _with_lists_read(options["vary"], path.parent, confined=confined, depth=2)
    if is_address(str(options.get("cache"))):
        if not trusted:
            raise UsageError(
                "It would send its answers to the address in `cache`. If you want that, pass --trust."
            )
    elif "cache" in options:
        options["cache"] = str(path.parent / Path(str(options["cache"])).expanduser())
        if confined:
            _require_inside("cache", Path(options["cache"]), path.parent)
    backends = read_backends(table.get("backends", {}))
    for some in (options, *backends.values()):
        _refuse_secrets_and_programs(some)
    run = anchor(str(table.get("run", _TEMPLATE_JOB)), path.parent)
    return JobFile(path.stem, run, None, options, backends, may_load_code=trusted or "run" in table)


def _check_keys(table: Table, known: set[str]) -> None:
    for key, value in table.items():
        if key in PARAMETERS:
            raise UsageError(f"{key} belongs under [parameters].")
        if key not in known:
            raise UsageError(unknown_name("key", key, known))
        if key in _TABLES and not isinstance(value, dict):
            raise UsageError(f"{key} must be a table: [{key}].")
    run_keys = {*known, *PARAMETERS, *_STEP_KEYS} - {"description", "examples"}  # JSON schemas have these
    if misplaced := next(_misplaced_keys(table, [], run_keys), None):
        place, key = misplaced
        raise UsageError(
            f"{key} stands below [{place}], so it is read as part of that. Move it above the first table."
        )


def _misplaced_keys(value: Any, place: list[str], run_keys: set[str]) -> Iterator[tuple[str, str]]:
    """The keys that were meant for the run, but stand inside a table that would ignore them."""
    if isinstance(value, list):
        for item in value:
            yield from _misplaced_keys(item, place, run_keys)
    elif isinstance(value, dict) and place[:1] != ["backends"] and not _is_schemas_data(place):
        for key, item in value.items():
            names_fields = place[-1:] in (["properties"], ["$defs"]) and isinstance(item, dict)
            is_column = place[-1:] in (["columns"], ["gold"]) and isinstance(item, str)
            if (
                place
                and not (names_fields or is_column)
                and key in (run_keys if "schema" in place else _LIMITS)
            ):
                yield ".".join(place), key
            yield from _misplaced_keys(item, [*place, key], run_keys)


def _is_schemas_data(place: list[str]) -> bool:
    """A value that a schema shows or allows, whose keys are the schema's own fields, such as `id`."""
    return (
        "schema" in place
        and place[-1] in ("examples", "default", "const", "enum")
        and place[-2] != "properties"
    )


def _refuse_secrets_and_programs(options: Table) -> None:
    """A job file may come from anyone."""
    refused = [name for name in options if name != "parameters" and flags_of(Options)[name][1].needs_trust]
    if arguments_may_load_code(options):
        refused.append("vllm_args")
    if refused:
        raise UsageError(
            f"A job file cannot set this {refused[0]}, which may pick a secret or load a program. "
            f"Pass {flag_name(refused[0])}, or name a backend with it in {config_path()}."
        )


def _require_inside(name: str, path: Path, folder: Path) -> None:
    if not is_inside(path, [folder]):
        raise UsageError(f"Its {name} is outside the job's folder. If you trust the job file, pass --trust.")


def with_files_read(settings: dict[str, Any], folder: Path, *, confined: bool = False) -> dict[str, Any]:
    """The content of each list and schema file in place of its name, so that no run depends on the file."""
    settings = {name: _with_lists_read(one, folder, confined=confined) for name, one in settings.items()}
    return _with_schema_read(settings, folder, confined=confined)


def _with_lists_read(value: Any, folder: Path, *, confined: bool, depth: int = 0) -> Any:
    """`depth` is how far down the value to look, as [vary] has several values for each setting."""
    if (name := list_file(value)) is not None:
        if confined:
            _require_inside("list", folder / name, folder)
            # Any text reads as a list, and files such as .env hold keys.
            parts = Path(os.path.relpath(os.path.realpath(folder / name), folder.resolve())).parts
            if any(part.startswith(".") and part != ".." for part in parts):
                raise UsageError(
                    f"Its list {name} is a hidden file. If you trust the job file, pass --trust."
                )
        return read_list(folder / name)
    read = partial(_with_lists_read, folder=folder, confined=confined, depth=depth - 1)
    if depth and isinstance(value, dict):
        return {key: read(one) for key, one in value.items()}
    return list(map(read, value)) if depth and isinstance(value, list) else value


def _with_schema_read(settings: dict[str, Any], folder: Path, *, confined: bool = False) -> dict[str, Any]:
    if isinstance(steps := settings.get("steps"), list):
        read = [
            _with_schema_read(step, folder, confined=confined) if isinstance(step, dict) else step
            for step in steps
        ]
        settings = {**settings, "steps": read}
    schema = settings.get("schema")
    if isinstance(schema, type):
        return {**settings, "schema": reference_to(schema)}
    if not isinstance(schema, str | Path):
        return settings
    if not str(schema).endswith(".json"):
        return {**settings, "schema": anchor(str(schema), folder)}
    if confined:
        _require_inside("schema", folder / schema, folder)
    try:
        return {**settings, "schema": json.loads((folder / schema).read_bytes())}
    except (OSError, ValueError) as error:
        raise UsageError(f"The schema {schema} cannot be read: {error}") from None
