"""Putting the report together as one HTML file."""

import base64
import hashlib
from collections.abc import Sequence
from datetime import datetime
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from ... import __version__
from ...display import clock, dollars
from ...errors import UsageError
from ...tables.writing import saving
from ...terminal import without_controls
from .facts import gather
from .figures import STATUSES, figure, metric_grids, side_by_side
from .history import history_charts

_MARK = b'<meta name="generator" content="nightmill'


def write_report(folders: Sequence[Path], target: Path) -> None:
    """An earlier report at `target` is replaced; any other file is not."""
    runs = [gather(folder) for folder in folders]
    script = _asset("search.js")
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_shown,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        clock=clock, dollars=dollars, figure=figure, moment=_moment, grids=metric_grids
    )
    page = environment.from_string(_asset("page.html")).render(
        runs=runs,
        comparison=side_by_side(runs),
        charts=history_charts(runs),
        statuses=STATUSES,
        version=__version__,
        now=datetime.now().timestamp(),
        style=Markup(_asset("style.css")),
        script=Markup(script),
        script_hash=Markup(base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()),
    )
    with saving(target) as draft:
        if target.exists() and not _is_report(target):
            raise UsageError(f"{target} exists and is not a nightmill report. Choose another --out.")
        draft.write_text(page, encoding="utf-8")


def _asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return _MARK in file.read(500)


def _shown(value: Any) -> Any:
    """Control characters are spelt out, as on the terminal. Markup is a subclass, and passes."""
    return without_controls(value.replace("\r\n", "\n")) if type(value) is str else value


def _moment(time: float) -> str:
    return f"{datetime.fromtimestamp(time).astimezone():%Y-%m-%d %H:%M %Z}"
