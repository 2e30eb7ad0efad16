"""A job that is ready to run: its spec, its function, and what follows from the two."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from ..backends.backend import Backend, Runtime
from ..backends.options import BackendOptions
from ..backends.registry import backend_class
from ..store.location import local_folder
from .declaration import AcrossRows, Call, Declaration, JobFunction, OnePrompt, Row, declaration_of
from .named_backends import resolved, table_of, users_backends
from .spec import Spec
from .target import Target, is_for_embeddings


class Variant(msgspec.Struct, frozen=True):
    """One combination of the varied settings. A plain run has a single one."""

    settings: Any
    backend: str  # by name; "" is the run's own
    kind: str
    own_target: Target
    # The layer that also goes to other backends: without the parameters of this backend alone.
    run_parameters: dict[str, Any]
    # The parameters that steer nightmill, and are not sent.
    steering: dict[str, Any] = {}
    model_is_default: bool = False
    # The backends that the job is known to send prompts to, by name; "" is the variant's own.
    prompted: frozenset[str] = frozenset()
    has_plain_embeddings: bool = False  # as in `Legacy`

    @property
    def model(self) -> str:
        return self.own_target.model

    @property
    def parameters(self) -> dict[str, Any]:
        return self.own_target.parameters

    def target(self, name: str | None, options: BackendOptions, model: str | None = None) -> Target:
        """The target of a call, which may name a backend and a model. `options` are that backend's."""
        if name:
            return Target(model or options.model, self.run_parameters, options.parameters)
        return Target(model, self.own_target.layers) if model else self.own_target

    def embedding_target(self, name: str | None, backend: Backend, model: str | None = None) -> Target:
        """The target without the parameters for prompts, which in a job with prompts include `extra_body`."""
        usual = self.target(name, backend.options)
        names = [one for one in usual.parameters if is_for_embeddings(one)]
        if self.has_plain_embeddings:
            names = [one for one in names if one == "dimensions"]
        elif self.prompted:
            own = () if (name or "") in self.prompted else backend.options.parameters
            names = [one for one in names if one == "dimensions" or one in own]
        return Target(
            model or backend.embedding_model(usual.model), {one: usual.parameters[one] for one in names}
        )


class Job(msgspec.Struct, frozen=True):
    spec: Spec
    function: JobFunction
    declaration: Declaration
    variants: list[Variant]

    def with_spec(self, **changes: Any) -> "Job":
        return replace(self, spec=replace(self.spec, **changes))

    def with_options(self, **changes: Any) -> "Job":
        return self.with_spec(options=replace(self.spec.options, **changes))

    @property
    def needs(self) -> list[str | tuple[str, ...]]:
        needs = self.declaration.needs
        each = (needs(variant.settings) if callable(needs) else needs for variant in self.variants)
        return list(dict.fromkeys(need for some in each for need in some))

    @property
    def adds(self) -> dict[str, Any]:
        adds = self.declaration.adds or {}
        each = (adds(variant.settings) if callable(adds) else adds for variant in self.variants)
        return {name: kind for some in each for name, kind in some.items()}

    def calls(self, variant: Variant) -> Sequence[Call]:
        """The requests that the job declares. There are none where only its code knows them."""
        return self.declaration.calls(variant.settings) if self.declaration.calls else ()

    def across_rows(self, variant: Variant) -> AcrossRows:
        return self.declaration.across_rows(variant.settings) if self.declaration.across_rows else {}

    def one_prompt(self, variant: Variant) -> OnePrompt | None:
        declared = declaration_of(self.function).one_prompt  # a cascade puts other functions in its place
        is_wrapper = hasattr(self.function, "__wrapped__")  # which has the declaration, and may do more
        return declared(variant.settings) if declared and not is_wrapper else None

    def check_input(self, rows: Callable[[], Iterator[Row]]) -> None:
        if self.declaration.check_input:
            self.declaration.check_input(rows, self.variants)

    @property
    def may_use_pool(self) -> bool:
        in_pool = any(backend_class(one.backend).in_pool for one in self.spec.backends.values())
        return in_pool or not self.spec.run.startswith("nightmill.prompts:")

    async def backend_options(self, name: str) -> BackendOptions:
        """The options of a backend that the spec or the user's config file names, or of a kind."""
        own = self.spec.options
        if name in self.spec.backends or name in ("", own.backend_name or own.backend, own.cheap):
            return self._known_options(name)
        return self._with_run_options(name, await resolved(BackendOptions, table_of(name, users_backends())))

    def idle_backend(self, name: str) -> Backend:
        """A backend of the spec that is never opened, and is only asked what it can do."""
        options = self._known_options(name)
        return backend_class(options.backend)(
            options,
            Runtime(self._store_folder, shares_gpus=self.may_use_pool, ray=self.spec.options.ray),
        )

    @property
    def _store_folder(self) -> Path:
        return local_folder(self.spec.options.cache)

    def _known_options(self, name: str) -> BackendOptions:
        options = self._with_run_options(name, self.spec.backends.get(name))
        if name in self.spec.backends or name != self.spec.options.cheap:
            return options
        # Another model on the run's own server. A bare price in dollars is the expensive model's.
        prices = {model: price for model, price in options.price.items() if model or isinstance(price, str)}
        return replace(
            options, model=name.partition(":")[2], revision="", parameters={}, batch=False, price=prices
        )

    def _with_run_options(self, name: str, named: BackendOptions | None) -> BackendOptions:
        """A named backend follows the run where it is silent, and `--no-batch` and `--no-flex` always."""
        run = self.spec.options
        own = named or BackendOptions(**{key: getattr(run, key) for key in BackendOptions.__struct_fields__})
        batch, flex = (
            whole if whole is False or part is None else part
            for whole, part in ((run.batch, own.batch), (run.flex, own.flex))
        )
        return replace(
            own,
            batch=batch,
            flex=flex and backend_class(own.backend).has_flex,
            timeout=own.timeout or run.timeout,
            price={model: price for model, price in run.price.items() if model} | own.price,
            **self._limits_for(name, own),
        )

    def _limits_for(self, name: str, own: BackendOptions) -> dict[str, int]:
        """The run's limits also hold for a backend in the place of its own, and for any if that is local."""
        run, spec = self.spec.options, self.spec
        if not (
            name in (run.backend_name, *spec.vary.get("backend", ())) or backend_class(run.backend).in_pool
        ):
            return {}
        table = spec.backends.get(run.backend_name)  # what this gave the run is for its server alone
        return {
            key: min(limit, getattr(own, key) or limit)
            for key in ("rpm", "tpm", "concurrency")
            if (limit := getattr(run, key)) and limit != getattr(table, key, None)
        }
