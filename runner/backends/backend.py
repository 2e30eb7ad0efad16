"""What nightmill needs to know of one kind of server. A new backend subclasses Backend or HttpBackend."""

import itertools
import logging
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from ..errors import UsageError
from ..store.keys import request_key
from .batch import BatchBackend
from .faults import BadParameter
from .media import Media
from .options import BackendOptions
from .prices.prices import Prices
from .reply import Reply
from .request import Request

if TYPE_CHECKING:
    from ..pool.pool import Pool


BYTES_A_TOKEN = 4  # about right for English, and what providers assume when a request arrives
_USUAL_IMAGE_TOKENS = 1500  # providers scale a large image down to about this
# Fields that buy more than the tokens of one prompt and one reply.
_UNBOUNDED = re.compile(
    r"web_search.*|search_parameters|plugins|mcp_servers|container|audio|modalities|prediction|models"
    r"|previous_response_id|conversation|prompt|documents|data_sources|max_tool_calls|context_management"
)


class Allowance(NamedTuple):
    """A rate limit as one reply states it."""

    limit: float
    remaining: float | None = None
    reset: float = 0.0  # seconds until all of it is available again; 0 if not stated
    period: float | None = None  # the seconds that the limit is for, if stated


Limits = Mapping[str, Allowance]


@dataclass(frozen=True)
class Runtime:
    """The run's resources that a backend may use. While checking or planning, there is no pool or folder."""

    store: Path
    log: logging.Logger = field(default_factory=lambda: logging.Logger("idle", logging.CRITICAL))
    pool: "Pool | None" = None
    folder: Path | None = None
    show: Callable[[str], None] = lambda activity: None
    shares_gpus: bool = False
    ray: str | None = None
    # Numbers the servers that any of the run's backends launch, so that each has a log of its own.
    server_numbers: Iterator[int] = field(default_factory=itertools.count)


@dataclass(frozen=True)
class Abilities:
    """What a model takes and gives, with the request parameters that it was asked about."""

    takes_temperature: bool = True
    gives_logprobs: bool = True
    reasons: bool = False  # before it answers, out of the same output limit


class Backend(ABC):
    """One kind of server. Making a backend opens no socket and starts no process; its first request does."""

    default_model: ClassVar[str] = ""
    default_embedding_model: ClassVar[str] = ""
    # It runs in the torch pool, so it has no limits to keep and nothing to pay.
    in_pool: ClassVar[bool] = False
    # A request that sets no temperature gets a random sample.
    samples_by_default: ClassVar[bool] = True
    has_flex: ClassVar[bool] = False
    # The server reuses its work on a prefix, so similar prompts should arrive together.
    reuses_prefixes: ClassVar[bool] = False
    # In one request for embeddings. Servers take more, but smaller groups keep several requests in flight.
    most_embedded_texts: ClassVar[int] = 128
    # For pacing and plans: the tokens of one second, where a model takes recordings.
    audio_tokens_a_second: ClassVar[float] = 0
    video_tokens_a_second: ClassVar[float] = 0
    # For `check_parameters`: the request parameters that it has no way to honour, each with some advice.
    refuses: ClassVar[Mapping[str, str]] = {}

    def __init__(self, options: BackendOptions, runtime: Runtime) -> None:
        self.options = options
        self.runtime = runtime
        # How often a server has answered again after a fault, as it does once restarted with other weights.
        self.recoveries = 0

    # Which server and which model

    @classmethod
    async def resolve(cls, options: BackendOptions) -> BackendOptions:
        """Check the options, and return them with `server` set and the defaults filled in."""
        return options

    @classmethod
    def needs_trust(cls, options: BackendOptions) -> bool:
        """Whether these options load code in some way that their Flag does not show."""
        return False

    @classmethod
    def is_former_name(cls, server: str, options: BackendOptions, run_folder: Path) -> bool:
        """Whether `server` is what an earlier release, in that run, called the server of these options."""
        return False

    async def sources(self, model: str) -> Sequence[str]:
        """The server's name in store keys. Names after the first are older ones, which are only read."""
        return [self.options.server]

    @property
    def may_change_models(self) -> bool:
        """Whether someone may put another model behind a name, with no change to `sources`."""
        return False

    async def served_weights(self, model: str) -> set[str]:
        """What each replica says of the model's weights. Raises Fault or RunStopped if none can be asked."""
        return {""}

    async def identity(self, model: str) -> str:
        """The model's name or, for a folder whose weights may change, a hash of them."""
        return model

    def keys(self, request: Request, sources: Sequence[str]) -> Sequence[str]:
        """The key to store the answer under, followed by any older keys to look it up by."""
        spellings = (request.key_fields(), *request.former_key_fields())
        return [request_key(source, fields) for fields in spellings for source in sources]

    def embedding_model(self, model: str) -> str:
        """The model for embeddings when the job names none. `model` is the run's own."""
        if model == self.default_model and self.default_embedding_model:
            return self.default_embedding_model
        return model

    def abilities(self, model: str, parameters: Mapping[str, Any]) -> Abilities:
        return Abilities()

    async def context_size(self, model: str) -> int | None:
        """How many tokens the model can read, if that can be found out at no cost."""
        return None

    # Sending

    @abstractmethod
    def encode(self, request: Request) -> Any:
        """Translate a request for `send`. Raises UsageError rather than drop what it cannot translate."""

    async def upload(self, request: Request) -> None:  # noqa: B027 - most send media inside the request
        """Put a live request's media on the server first, outside its time limit and the budget."""

    @abstractmethod
    async def send(self, request: Request, encoded: Any) -> tuple[Reply, Limits]:
        """Send a request. Raises Fault to have it retried, RowError to fail its row, or RunStopped."""

    def adapt(self, encoded: Any, rejection: BadParameter) -> bool:
        """Learn from a rejected request. True if `encode` will now spell it in a way that may pass."""
        return False

    @cached_property
    def batches(self) -> BatchBackend | None:
        return None

    @property
    def gpu_left_to_pool(self) -> float:
        """How much of a cluster's GPU a pool worker may ask for, beside the servers that this launches."""
        return 1.0

    @property
    def starting(self) -> bool:
        return False

    async def ready(self) -> None:  # noqa: B027 - most servers are there already
        """Wait until the server is no longer `starting`."""

    async def queue(self, in_flight: int) -> tuple[int, int] | None:
        """How many requests the server says are running and waiting. None if it does not say."""
        return None

    async def close(self) -> None:  # noqa: B027 - not all have anything to close
        """Close the backend's sockets, and end any servers that it launched."""

    # Counting and paying

    @cached_property
    def prices(self) -> Prices:
        return Prices(self.options.price, self.runtime.store)

    @property
    def bills_as_documented(self) -> bool:
        """Whether the server is known to bill no more than a request's size and output limit allow."""
        return False

    def output_cap(self, request: Request) -> int | None:
        """The output limit that is sent, which a backend may have to supply itself."""
        return request.output_cap

    def media_tokens(self, model: str, media: Media) -> float:
        """Estimate an attachment's tokens for pacing and plans. The budget goes by `Media.most_tokens`."""
        if media.seconds:
            return media.seconds * (self.audio_tokens_a_second + media.is_video * self.video_tokens_a_second)
        return _USUAL_IMAGE_TOKENS * (media.pages or 1)

    def input_tokens(self, model: str, text: str, media: Sequence[Media]) -> float:
        guess = len(text) / BYTES_A_TOKEN + 1
        return guess + sum(self.media_tokens(model, one) for one in media) if media else guess

    def unbounded(self, request: Request) -> str | None:
        """The name of a parameter that makes the request's cost impossible to bound, if it has one."""
        tools = request.parameters.get("tools") or ()
        if any(isinstance(tool, dict) and tool.get("type", "function") != "function" for tool in tools):
            return "tools"
        return next((name for name in request.parameters if _UNBOUNDED.fullmatch(name)), None)

    def check_parameters(self, request: Request) -> None:
        """Refuse the parameters in `refuses`, except those set to false, which ask for nothing."""
        for name, value in request.parameters.items():
            if name in self.refuses and value is not False:
                raise self.cannot(repr(name), self.refuses[name])

    def cannot(self, what: str, advice: str = "") -> UsageError:
        return UsageError(f"The {self.options.backend} backend cannot honour {what}. {advice}".strip())
