"""Weights files: safetensors whose header says what they are. Nothing here imports torch."""

import json
from importlib.resources import files
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from .. import UsageError

FORMAT = 1
WEIGHTS_FILE = "weights.safetensors"


def locate(weights: str | None, kind: str) -> Path:
    """A weights file, the one in a training folder, or the shipped one of this kind."""
    if weights is None:
        return Path(str(files("nightmill.jobs") / "weights" / f"{kind}.safetensors"))
    path = Path(weights).expanduser().resolve()
    return path / WEIGHTS_FILE if path.is_dir() else path


def header(about: dict[str, Any]) -> dict[str, str]:
    return {"nightmill": json.dumps({**about, "format": FORMAT})}


def describe(path: Path, kind: str) -> dict[str, Any]:
    """What `header` recorded in a file."""
    try:
        with safe_open(path, framework="numpy") as stored:
            about: dict[str, Any] = json.loads((stored.metadata() or {})["nightmill"])
    except (OSError, SafetensorError, KeyError, ValueError) as error:
        raise UsageError(f"{path} is not a file that `nightmill train` wrote ({error}).") from error
    if about["format"] != FORMAT:
        raise UsageError(f"{path} has format {about['format']}; this nightmill reads format {FORMAT}.")
    if about["kind"] != kind:
        raise UsageError(f"{path} holds {about['kind']} weights, where {kind} weights are needed.")
    return about
