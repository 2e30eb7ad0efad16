"""Finding a run's store, code and input again, from any working folder and after its project has moved."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from shlex import quote
from typing import Any

import msgspec
from msgspec.structs import replace

from ...errors import UsageError
from ...spec.options import default_store
from ...spec.spec import Spec
from ...spec.trust import approve_if_own, code_references, is_own_store, state_folder
from ...store import upkeep
from ...store.database import FORMAT_KEY
from ...store.keys import digest
from ...store.location import folder_of, is_shared
from .run_folder import REPEAT_RUN, RunFolder

_PAY_AGAIN = "To pay for them again, pass --new-store."


class StoreChoice(msgspec.Struct, frozen=True):
    is_named: bool  # by the user, and not only the default
    may_be_new: bool


def moved_places(path: Path, spec: Spec, folder: RunFolder) -> Iterator[Path]:
    """Where a path that the spec has would be now, if it has moved together with the run folder."""
    here = folder.path.resolve()
    if spec.folder:
        yield (here / os.path.relpath(path, spec.folder)).resolve()
    else:  # its earlier place is unknown, so each ending of the path is tried near the folder
        tails = (path.parts[start:] for start in range(1, len(path.parts)))
        yield from (above.joinpath(*tail) for tail in tails for above in (here, *here.parents))


def relocated(spec: Spec, folder: RunFolder, *, trusted: bool) -> Spec:
    """The saved job with its code and its input where they are now."""

    def found(path: Path) -> Path:
        moved = (place for place in moved_places(path, spec, folder) if place.exists())
        return path if path.exists() else next(moved, path)

    renamed = {}
    for reference in code_references(spec):
        home, _, name = reference.rpartition(":")
        if home.endswith(".py") and (file := found(Path(home))) != Path(home):
            renamed[reference] = f"{file}:{name}"
            if not (approve_if_own(renamed[reference], folder.stamp) or trusted):
                raise UsageError(
                    f"The job's code is no longer in {home}. If you trust {file} in its place, pass --trust."
                )
    input_folder = spec.input_folder and str(found(Path(spec.input_folder)))
    if input_folder != spec.input_folder:
        approve_if_own(input_folder, folder.stamp)
    origin = spec.origin
    inputs = [str(found(Path(path).parent) / Path(path).name) for path in origin.inputs]
    return replace(
        spec,
        run=renamed.get(spec.run, spec.run),
        settings=_with_renamed(spec.settings, renamed),
        vary=_with_renamed(spec.vary, renamed),
        input_folder=input_folder,
        origin=replace(origin, inputs=inputs, job_file=origin.job_file and str(found(Path(origin.job_file)))),
    )


def own_input_folder(spec: Spec, folder: RunFolder) -> str:
    """What the paths in a run's cells are relative to, or "" if the run is not the user's own."""
    place = relocated(spec, folder, trusted=True).input_folder
    return place if place and approve_if_own(place, folder.stamp) else ""


def require_code(spec: Spec) -> None:
    for file in (reference.rpartition(":")[0] for reference in code_references(spec)):
        if file.endswith(".py") and not Path(file).exists():
            raise UsageError(f"The job's code is no longer in {file}. {REPEAT_RUN}, with the job's new path.")


def _with_renamed(value: Any, renamed: dict[str, str]) -> Any:
    if isinstance(value, dict):
        return {key: _with_renamed(item, renamed) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_renamed(item, renamed) for item in value]
    return renamed.get(value, value) if isinstance(value, str) else value


def store_of(spec: Spec, saved: Spec | None, folder: RunFolder, choice: StoreChoice) -> str:
    """The store to use. `saved` is the run that the folder holds, whose answers must not be bought again."""
    chosen, mark = spec.options.cache, folder.read_store_mark()
    if saved and (mark or saved.legacy.store_is_unmarked):
        return _store_of_saved_run(chosen, saved, folder, choice)
    if choice.is_named:
        return chosen
    if saved and not (is_own_store(chosen) or (folder_of(chosen) and holds(chosen, FORMAT_KEY))):
        chosen = default_store()  # a folder from someone else may not say where files are made
    store = _remembered_store(spec) or chosen
    # The mark outlasts a damaged job.json, and a kill in the middle of an overwrite.
    if mark and not (choice.may_be_new or holds(store, mark)):
        raise _lost(folder, f"not in {store}")
    return store


def _store_of_saved_run(chosen: str, saved: Spec, folder: RunFolder, choice: StoreChoice) -> str:
    before, mark = saved.options.cache, folder.read_store_mark()
    if path := folder_of(before):
        places = [before, *map(str, moved_places(path, saved, folder))]
    else:  # a folder from someone else may not say where answers are uploaded
        places = [before] if is_own_store(before) else []
    if choice.is_named:
        places.insert(0, chosen)
    if mark:
        places += [chosen, default_store()]
    found = next((place for place in places if _is_store_of(saved, mark, place)), None)
    if found and (found == chosen or not choice.is_named):
        return found
    if choice.may_be_new:
        return chosen if choice.is_named else default_store()
    if found:
        raise UsageError(
            f"The answers of {folder.path} are in the store {found}, and not in {chosen}. Pass --cache "
            f"{quote(found)}, or first copy them with `nightmill store merge {quote(found)} "
            f"--cache {quote(chosen)}`. {_PAY_AGAIN}"
        )
    raise _lost(folder, f"no longer in {before}")


def _lost(folder: RunFolder, where: str) -> UsageError:
    return UsageError(
        f"The store with the answers of {folder.path} is {where}. "
        f"Pass --cache with the folder that it is in now. {_PAY_AGAIN}"
    )


def _is_store_of(saved: Spec, mark: str, store: str) -> bool:
    if not mark and saved.legacy.answered_between and not is_shared(store):
        return upkeep.holds_answer_from(Path(store), *saved.legacy.answered_between)
    return holds(store, mark or FORMAT_KEY)


def holds(store: str, mark: str) -> bool:
    """Whether a store has a run's mark or, for FORMAT_KEY, whether it is there."""
    if not is_shared(store):
        return upkeep.holds(Path(store), mark)
    from ...store.shared import upkeep as shared_upkeep  # which imports obstore

    return shared_upkeep.holds(store, mark)


def remember_store(spec: Spec) -> None:
    """Note the run's store, so that the same command finds it from another working folder."""
    if note := _store_note(spec):
        with suppress(OSError):
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_bytes(os.fsencode(spec.options.cache))


def _remembered_store(spec: Spec) -> str | None:
    with suppress(OSError):
        if (note := _store_note(spec)) and holds(store := os.fsdecode(note.read_bytes()), FORMAT_KEY):
            return store
    return None


def _store_note(spec: Spec) -> Path | None:
    """The file that names the store. Only a run that sends files to a server, and so may pay, has one."""
    servers = sorted(one.server for one in (spec.options, *spec.backends.values()) if one.base_url)
    if not (servers and spec.origin.inputs):
        return None
    return state_folder() / "stores" / digest([spec.name, spec.origin.inputs, servers])
