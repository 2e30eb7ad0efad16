"""The options of one backend, and the annotation that makes an option a flag."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta

Count = Annotated[int, Meta(gt=0)]
Amount = Annotated[float, Meta(gt=0, lt=1e12)]
# Dollars a million tokens (input, output, cached input, cache writes), or the provider whose list applies.
Price = Annotated[list[Annotated[float, Meta(ge=0, lt=1e6)]], Meta(min_length=2, max_length=4)] | str

DEFAULT_BACKEND = "local"

# The official SDKs wait ten minutes, and OpenAI advises fifteen on the flex tier.
_TIMEOUT, _FLEX_TIMEOUT = 600.0, 900.0


class Flag(msgspec.Struct, frozen=True):
    """An option that users can give: as a flag, as a key of a job file and as a keyword in Python."""

    help: str
    metavar: str = ""
    name: str = ""  # on the command line, where it is not the option's own
    fixed: bool = False  # it makes a run what it is, so `resume` takes it from the run folder
    in_files: bool = True
    needs_trust: bool = False  # it picks a secret or a program, so a file from someone else cannot set it


class BackendOptions(msgspec.Struct, kw_only=True, frozen=True, omit_defaults=True):
    backend: Annotated[
        str,
        Flag(
            "local (default), openai, openai-responses, anthropic, gemini, vllm, or a named backend.",
            "NAME",
            fixed=True,
        ),
    ] = DEFAULT_BACKEND
    model: Annotated[str, Flag("The model. Each backend has a default.", "NAME", fixed=True)] = ""
    revision: Annotated[
        str, Flag("Tells other weights from those that a server had under the same name.", "TEXT", fixed=True)
    ] = ""
    base_url: Annotated[list[str], Flag("The server. Repeat it for replicas.", "URL")] = []
    api_key_env: Annotated[
        str | None, Flag("The environment variable with this server's key.", "NAME", needs_trust=True)
    ] = None
    api_key_command: Annotated[
        str | None,
        Flag("A command that prints the key. It runs again when that expires.", "COMMAND", needs_trust=True),
    ] = None
    rpm: Annotated[Count | None, Flag("At most this many requests a minute.", "N")] = None
    tpm: Annotated[Count | None, Flag("At most this many tokens a minute.", "N")] = None
    concurrency: Annotated[
        Count | None, Flag("Keep this many in flight. Default: found as the run goes.", "N")
    ] = None
    timeout: Annotated[Amount | None, Flag("For one request. Default: 600; flex, 900.", "SECONDS")] = None
    price: Annotated[
        dict[str, Price],
        Flag("Dollars a million tokens, or a provider's name for its list.", "[MODEL=]IN,OUT[,CACHED]"),
    ] = {}
    flex: Annotated[bool | None, Flag("Half price and slower: the flex tier.")] = None
    batch: Annotated[bool | None, Flag("Half price, within 24 hours a step: the Batch API.")] = None
    vllm_args: Annotated[str, Flag("Further arguments for `vllm serve`.", "TEXT", fixed=True)] = ""
    vllm_program: Annotated[
        str | None, Flag("The vllm program of another environment.", "PATH", needs_trust=True)
    ] = None
    replicas: Annotated[Count | None, Flag("vLLM servers to launch. Default: by GPUs.", "N")] = None

    # A named backend's own request parameters, over the run's.
    parameters: dict[str, Any] = {}
    # The server as the store knows it, which stays the same when the server moves.
    server: str = ""
    # Whether the user gave `base_url`, and not a file that anyone may have written.
    own_url: bool = False

    @property
    def names_key(self) -> bool:
        """Whether the user has said where the key is, so that no provider's variable is read."""
        return bool(self.api_key_env or self.api_key_command)

    @property
    def request_seconds(self) -> float:
        return self.timeout or (_FLEX_TIMEOUT if self.flex else _TIMEOUT)
