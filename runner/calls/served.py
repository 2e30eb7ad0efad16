"""Which model is behind a name on a server, so that no table mixes two and no key stands for two.

The store notes each model that a server has had under a name. A run pins the one whose answer it uses first.
"""

import asyncio
import time
from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from ..backends.backend import Backend
from ..backends.faults import Fault
from ..backends.http.address import usual_spelling
from ..backends.model_names import answering_model, is_form_of
from ..backends.reply import Reply
from ..backends.request import Request
from ..errors import RunStopped
from ..pacing.outage import Outage
from ..store.keys import Key, digest
from ..store.sample_keys import spare_place
from ..store.store import Store
from .answers import UNDATED_ANSWERS_TIME
from .pins import ANY_MODEL, Pin, Pins, Weights

_LISTING_GAP_SECONDS = 30  # Ollama swaps weights with no fault to show it, and one look costs next to nothing
_IF_WANTED = "If that is what you want, pass --any-model."
_UNKNOWN_WEIGHTS = (
    "Some stored answers of %r are from a release that recorded no weights, so they may not be from %r. "
    "To ask again, pass --revision NAME."
)
_WAYS_ON = (
    "Put the first one back and resume or, for a table of the new one's answers, repeat the `nightmill run` "
    "command with --overwrite. If they are the same model, or a mix will do, resume with --any-model."
)


class StaleGuess(RunStopped):
    """A new run took the server to have the model that it last had. Begun again, it has the right one."""


class ServedModels:
    """The served models of one run, with the pins and the store that they share."""

    def __init__(
        self,
        store: Store,
        pins: Pins,
        *,
        any_model: bool = False,
        patience: float = 0.0,
        read_only: bool = False,
    ) -> None:
        self.store = store
        self.pins = pins
        self.any_model = any_model
        self.patience = patience
        self.read_only = read_only
        self.guessed: set[str] = set()  # the names of new pins that no live reply has confirmed
        self._models: dict[str, ServedModel] = {}
        self._first_asked: dict[tuple[str, bool, str], str] = {}

    async def find(self, name: str, backend: Backend, model: str, plain: Sequence[str]) -> "ServedModel":
        """The model behind a name, given the `plain` sources, which say nothing of weights."""
        pin_name = f"{plain[0]} {model}"
        if pin_name not in self._models:
            served = ServedModel(self, pin_name, backend, Pin(name, model, Weights()), plain)
            await served.choose_weights()
            self._models.setdefault(pin_name, served)
        return self._models[pin_name]

    def check_names_differ(self, backend: Backend, request: Request, named: str) -> None:
        """Two names that one model answers would pass for two models."""
        server = backend.options.base_url[0]
        answering = usual_spelling(server), bool(request.texts), named.lower()
        names = self._first_asked.setdefault(answering, request.model), request.model
        if names[0] != names[1] and not all(is_form_of(name, named) for name in names):
            raise RunStopped(
                f"{server} answers both {names[0]!r} and {names[1]!r} with the model {named!r}. Start a "
                f"server for each model, and name a backend for each. {_IF_WANTED}"
            )


class ServedModel:
    """Follows which weights are behind one model name on one server."""

    def __init__(
        self, run: ServedModels, pin_name: str, backend: Backend, blank: Pin, plain: Sequence[str]
    ) -> None:
        self._run = run
        self._pin_name = pin_name
        self._backend = backend
        self._plain = plain
        self._pin = run.pins.by_name.get(pin_name, blank)
        self._note_prefix = f"served {digest(pin_name)} "
        self._checked_names: set[str] = set()
        self._new_names: set[str] = set()  # that live replies gave, and that the pin did not have
        self._others: dict[str, Weights] = {}  # the other models that have answered, by their name
        self._other_listing: str | None = None  # what the server lists, if that is no longer the pin's
        self._is_noted = self._allows_any_model = False
        self._looking = asyncio.Lock()
        self._next_look = 0.0
        self._recoveries = self._names_before_look = 0  # as they stood when the last look began
        self._lists_no_weights = False
        self._stop: RunStopped | None = None

    @property
    def sources(self) -> list[str]:
        return self._sources(self._pin.weights)

    async def choose_weights(self) -> None:
        """Settle which weights the keys stand for. A run that has answers does not ask the server."""
        run, options = self._run, self._backend.options
        urls = [usual_spelling(url) for url in options.base_url]
        moves = self._pin.moves
        place = ANY_MODEL if run.any_model else "" if usual_spelling(options.server) in urls else urls[0]
        if ANY_MODEL not in moves and place != (moves[-1] if moves else ""):
            self._pin = replace(self._pin, moves=(*moves, place))
        self._allows_any_model = ANY_MODEL in self._pin.moves
        is_pinned = self._pin_name in run.pins.by_name
        if not (is_pinned or run.pins.is_older):
            self._set(await self._current_weights())
            run.guessed.add(self._pin_name)
            if self._allows_any_model and self._pin.weights.listed:  # or the next weights would get its keys
                self._put_note(self._pin.weights)
        elif self._pin.weights.listed is None and (first := [one for one in self._noted() if not one.label]):
            self._set(replace(first[-1], replied=self._pin.weights.replied or first[-1].replied))
        if is_pinned and self._pin.moves != moves:
            self._save()

    async def check_listing(self) -> None:
        """Stops the run if the server now lists other weights than those that the keys stand for."""
        if self._is_look_due:
            await self._look_at_listing()
        if self._stop and not isinstance(self._stop, StaleGuess):
            raise self._stop

    async def key_for(self, request: Request, reply: Reply) -> Key:
        """Where a live reply is stored: under the request's key, unless another model wrote it."""
        if self._allows_any_model:
            return request.key
        replied = answering_model(request.model, reply.model)
        if replied and replied != self._pin.weights.replied:
            self._new_names.add(replied)  # the listing may have changed as well
        if self._is_look_due:
            await self._look_at_listing()
        weights = self._pin.weights
        if replied and weights.replied and replied != weights.replied:
            # It is paid for, so it is kept for a run of the model that wrote it.
            other = self._other_model(replied)
            own_digest = self._backend.keys(request, self._sources(other))[0]
            return Key(own_digest, request.key.row_id, spare_place(request.key.place))
        if self._stop and not (replied and self._others):  # nothing shows which weights wrote it
            raise self._stop
        if self._stop:
            return request.key
        if not self._is_noted or (replied and not weights.replied):
            self._is_noted = True
            self._run.guessed.discard(self._pin_name)
            self._set(replace(weights, replied=weights.replied or replied))
            self._note(self._pin.weights)
            self._save()
        return request.key

    def check_reply(self, request: Request, reply: Reply) -> None:
        """Stops the run if this reply would put another model's answer in its table."""
        if self._stop:
            raise self._stop
        is_first_old_answer = reply.answered_at == UNDATED_ANSWERS_TIME and not self._pin.has_unknown_weights
        if reply.model in self._checked_names and not is_first_old_answer:
            return
        weights, replied = self._pin.weights, answering_model(request.model, reply.model)
        # An answer from the store or from a batch may be the first that the run uses.
        if self._pin_name not in self._run.pins.by_name or (replied and not weights.replied):
            self._set(replace(weights, replied=replied or weights.replied))
            if weights.listed is not None and self._pin.weights not in self._noted():
                self._note(self._pin.weights)
            self._save()
        if is_first_old_answer:
            self._pin = replace(self._pin, has_unknown_weights=True)
            self._save()
            if weights.listed and weights.listed != self._pin.model and not self._run.pins.is_older:
                self._backend.runtime.log.warning(_UNKNOWN_WEIGHTS, request.model, weights.listed)
        if replied and not self._allows_any_model:
            if replied != self._pin.weights.replied:
                raise RunStopped(
                    f"The answers for {request.model!r} come from both {weights.replied!r} and {replied!r}. "
                    f"To ask all rows again, repeat the `nightmill run` command with --overwrite and a new "
                    f"--revision. To keep the mix, resume with --any-model."
                )
            if not self._backend.bills_as_documented:  # on Azure, two deployments may have one model
                self._run.check_names_differ(self._backend, request, reply.model)
        self._checked_names.add(reply.model)

    @property
    def _is_look_due(self) -> bool:
        if self._stop or self._allows_any_model or self._lists_no_weights:
            return False
        has_news = self._recoveries != self._backend.recoveries or self._names_before_look != len(
            self._new_names
        )
        return has_news or time.monotonic() >= self._next_look

    def _sources(self, weights: Weights) -> list[str]:
        own = [f"{self._plain[0]} weights {weights.label}"] if weights.label else list(self._plain)
        moves = self._pin.moves
        return [f"{own[0]} then {moves[:count]}" for count in range(len(moves), 0, -1)] + own

    async def _look_at_listing(self) -> None:
        async with self._looking:
            if self._is_look_due:
                try:
                    self._compare(await self._listed())
                except (Fault, _Unanswered):
                    # A server that answers requests, and has never listed weights, is not asked for ever.
                    self._lists_no_weights = self._recoveries > 0 and not self._pin.weights.listed

    async def _listed(self) -> str:
        recoveries, names = self._backend.recoveries, len(self._new_names)
        try:
            said = await self._backend.served_weights(self._pin.model)
        except RunStopped as refusal:
            raise _Unanswered(str(refusal)) from None
        finally:
            self._next_look = time.monotonic() + _LISTING_GAP_SECONDS
            self._recoveries, self._names_before_look = recoveries, names
        if len(stated := sorted(said - {""})) > 1 and not self._allows_any_model:
            self._stop = RunStopped(
                f"The replicas have different weights for {self._pin.model!r}: {' and '.join(stated)}. "
                f"{_IF_WANTED}"
            )
            raise self._stop
        self._lists_no_weights = not stated
        return max(said)

    async def _current_weights(self) -> Weights:
        noted, outage = self._noted(), Outage(self._run.patience)
        while True:
            try:
                listed = await self._listed()
            except (Fault, _Unanswered) as error:
                if self._allows_any_model or all(one.listed in ("", self._pin.model) for one in noted):
                    return noted[-1] if noted else Weights()
                # The server may be loading the next checkpoint, so its last one is no safe guess.
                if self._run.read_only:
                    return Weights(label="unknown")
                if not isinstance(error, Fault):
                    raise
                self._backend.runtime.show(f"waiting for the server to name its weights: {error}")
                try:
                    await asyncio.sleep(outage.probe_failed(error, time.monotonic()))
                except RunStopped as stop:
                    raise RunStopped(
                        f"Only the server can say which weights it has for {self._pin.model!r} now. To use "
                        f"stored answers without it, resume the run that asked for them. {stop}"
                    ) from None
            else:
                self._backend.runtime.show("")
                noted = self._noted()
                # Merged stores may each have had other weights under one label.
                shared = {one.label for one in noted if one.listed != listed}
                same = [one for one in noted if one.listed == listed and one.label not in shared]
                return same[-1] if same else Weights(listed, label=digest([listed]) if noted else "")

    def _compare(self, listed: str) -> None:
        weights = self._pin.weights
        if weights.listed is None:
            self._set(replace(weights, listed=listed))
            if self._pin_name in self._run.pins.by_name:
                self._save()
        elif listed != weights.listed and ((listed and weights.listed) or not self._pin.moves):
            self._other_listing, self._stop = listed, RunStopped(self._change(weights.listed, listed))

    def _other_model(self, replied: str) -> Weights:
        """Notes that the server's replies now name this model, and has the run stop or begin again."""
        if replied in self._others:
            return self._others[replied]
        run, was = self._run, self._pin.weights
        listed = self._other_listing or was.listed or ""
        labels = {(one.listed, one.replied): one.label for one in self._noted()}
        other = Weights(listed, replied, labels.get((listed, replied), digest([listed, replied])))
        self._others[replied] = other
        self._note(other)
        if not self._stop:
            if self._pin_name in run.guessed:
                kept = {name: pin for name, pin in run.pins.by_name.items() if name not in run.guessed}
                run.pins.by_name = kept | {self._pin_name: replace(self._pin, weights=other)}
                run.pins.save()
                self._stop = StaleGuess(f"{replied!r} now answers for {self._pin.model!r}.")
            else:
                self._stop = RunStopped(self._change(was.replied, replied))
        return other

    def _change(self, was: str, now: str) -> str:
        was, now = (repr(name) if name else "unnamed weights" for name in (was, now))
        return f"The run has {was} for {self._pin.model!r}, and the server now answers with {now}. {_WAYS_ON}"

    def _set(self, weights: Weights) -> None:
        self._pin = replace(self._pin, weights=weights)

    def _save(self) -> None:
        self._run.pins.by_name[self._pin_name] = self._pin
        if not self._run.read_only:
            self._run.pins.save()

    def _noted(self) -> list[Weights]:
        """The models that the store has seen under this name, the latest last."""
        notes = sorted(self._run.store.reader.keys_from(self._note_prefix))
        return [msgspec.json.decode(note.partition(" ")[2], type=Weights) for note in notes]

    def _note(self, weights: Weights) -> None:
        """Note weights that have answered. After a move, they may be another server's."""
        if not self._pin.moves:
            self._put_note(weights)

    def _put_note(self, weights: Weights) -> None:
        """Write a marker for these weights. It is committed no later than the answers that follow."""
        weights, noted = replace(weights, listed=weights.listed or ""), self._noted()
        if not (self._run.read_only or noted[-1:] == [weights]):
            key = f"{self._note_prefix}{len(noted):06} {msgspec.json.encode(weights).decode()}"
            self._run.store.put_marker(key).cancel()  # a store that fails will fail that answer too


class _Unanswered(RunStopped):
    """The server refuses to list its models, as it may for a key without access."""
