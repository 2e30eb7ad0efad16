"""How a run is carried out: one field for each flag, job-file key and keyword of the Python API."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from ..errors import UsageError, unknown_name
from .settings import PARAMETERS

Count = Annotated[int, Meta(gt=0)]
Amount = Annotated[float, Meta(gt=0, lt=1e12)]
Price = Annotated[list[Annotated[float, Meta(ge=0, lt=1e6)]], Meta(min_length=2, max_length=3)]

_TIMEOUT, _FLEX_TIMEOUT = 600.0, 900.0


class Options(msgspec.Struct, kw_only=True):
    backend: Literal["local", "openai", "vllm"] = "local"
    model: str = ""
    base_url: list[str] = []
    api_key_env: str | None = None
    cache: str = ""
    limit: Count | None = None
    rpm: Count | None = None
    tpm: Count | None = None
    concurrency: Count = 1000
    timeout: Amount | None = None
    retries: Annotated[int, Meta(ge=0)] = 8
    patience: Amount = 6 * 3600.0
    keep_going: bool = False
    budget: Annotated[float, Meta(ge=0, lt=1e12)] | None = None
    price: dict[str, Price] = {}
    flex: bool = False
    batch: bool = False
    live_after: str | None = None
    redo_truncated: list[Count] = []
    workers: Count | None = None
    ray: str | None = None
    vllm_args: str = ""
    vllm_program: str | None = None
    replicas: Count | None = None

    @property
    def request_seconds(self) -> float:
        return self.timeout or (_FLEX_TIMEOUT if self.flex else _TIMEOUT)

    def updated(self, changes: Mapping[str, Any]) -> "Options":
        """These options with the given ones over them. None means not given."""
        values = msgspec.structs.asdict(self)
        for name, value in changes.items():
            if name in PARAMETERS:
                raise UsageError(f"{name} is a request parameter: pass settings={{{name!r}: ...}}.")
            if name not in values:
                raise UsageError(unknown_name("option", name, values))
            if value is not None:
                values[name] = _as_field(name, value)
        try:
            return msgspec.convert(values, Options, strict=False)
        except msgspec.ValidationError as error:
            fault, _, place = str(error).partition(" - at `$.")
            flag = re.split(r"\W", place)[0].replace("_", "-")
            raise UsageError(f"--{flag}: {fault.replace('`', '')}.") from None


def _as_field(name: str, value: Any) -> Any:
    """The shorter ways to write a value, in the field's own form."""
    if name == "price" and not isinstance(value, Mapping):
        if not isinstance(value, list | tuple) or not all(isinstance(one, str) for one in value):
            value = [value if isinstance(value, str) else ",".join(map(str, value))]
        named = (one.rpartition("=") for one in value)
        return {model: [part.strip() for part in prices.split(",")] for model, _, prices in named}
    if name in ("base_url", "redo_truncated") and not isinstance(value, list | tuple):
        return [value]
    return str(value) if isinstance(value, Path) else value
