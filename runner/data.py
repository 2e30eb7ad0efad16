"""Where the public data sets lie on this machine."""

import os
from pathlib import Path

from .errors import UsageError


def data_folder() -> Path:
    """`NIGHTMILL_DATA`, or the folder that `nightmill data fetch` fills."""
    return Path(os.environ.get("NIGHTMILL_DATA") or Path.home() / ".cache" / "nightmill" / "data")


def data_path(name: str) -> Path:
    """A file of the public data, such as `ckbp/ckbp2.0.csv`."""
    path = data_folder() / name
    if not path.exists():
        raise UsageError(f"{path} is missing. Run `nightmill data fetch`, or set NIGHTMILL_DATA.")
    return path
