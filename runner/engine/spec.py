"""The resolved job, as a run folder keeps it in job.json."""

import itertools
from pathlib import Path
from typing import Any

import msgspec

from .options import Options

FORMAT = 1


class Spec(msgspec.Struct, kw_only=True):
    format: int
    name: str
    run: str
    settings: dict[str, Any]
    parameters: dict[str, Any]
    vary: dict[str, list[Any]]
    columns: dict[str, str]
    optional_columns: list[str]
    options: Options
    server: str  # as the store knows it, even after the server has moved
    input: str = ""
    input_digest: str = ""
    code_digest: str = ""

    @property
    def identity(self) -> dict[str, Any]:
        """What makes one run's table differ from another's, by the name that a user knows it under."""
        return {
            "job": Path(self.run).name,
            "input": self.input_digest,
            "settings": sorted(self.settings.items()),
            "request parameters": sorted(self.parameters.items()),
            "--vary": list(self.vary.items()),
            "backend": self.options.backend,
            "model": self.options.model,
            "server": self.server,
        }

    @property
    def combinations(self) -> list[dict[str, Any]]:
        return [
            dict(zip(self.vary, values, strict=True)) for values in itertools.product(*self.vary.values())
        ]

    @property
    def labels(self) -> list[dict[str, str]]:
        """Each combination as it stands in the results."""
        return [{name: _as_text(value) for name, value in one.items()} for one in self.combinations]


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()
