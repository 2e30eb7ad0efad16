"""What packages add to nightmill through entry points: jobs, commands, report sections and more."""

import pkgutil
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

# Searching the installed packages takes as long as a small run, so nightmill's own jobs do without it.
_OWN_JOBS = {"prompts": "nightmill.jobs:prompts.toml", "embed": "nightmill.jobs:embed.toml"}

_loaded: set[str] = set()


@cache
def registered(group: str) -> dict[str, str]:
    """The entry points in the group `nightmill.GROUP`, as `package.module:name` by name."""
    from importlib.metadata import entry_points

    return {point.name: point.value for point in entry_points(group=f"nightmill.{group}")}


def note_loaded(reference: str) -> None:
    _loaded.add(reference)


def has_loaded_outside_code() -> bool:
    """Whether this process has loaded a user's or another package's job, schema, backend or command."""
    return not all(reference.startswith("nightmill.") for reference in _loaded)


def load_registered(group: str, name: str) -> Any:
    note_loaded(registered(group)[name])
    return pkgutil.resolve_name(registered(group)[name])


def job_names() -> list[str]:
    return sorted({*_OWN_JOBS, *registered("jobs")})


def job_file(name: str) -> Path | None:
    """The TOML file of the job with this name, which a package registers as `package:file.toml`."""
    if name.endswith(".toml"):
        return None
    place = _OWN_JOBS.get(name) or registered("jobs").get(name)
    if not place:
        return None
    package, _, file = place.partition(":")
    return Path(str(files(package) / file))
