"""The names by which a store knows a run. The same command gives them again on any machine."""

import io
import itertools
from collections.abc import Collection
from contextlib import suppress
from hashlib import blake2b

import msgspec
from msgspec.structs import replace

from ...calls.account import Member
from ...spec.spec import Spec
from ...store.keys import digest
from ...store.row_index import encode
from ...store.shared.bucket import ACCOUNTS, Bucket
from ...store.shared.frames import Damaged, frame, read_frames
from ...tables.staged import StagedInput
from ..rows.selection import shard_of
from .run_folder import RunFolder


class _Input(msgspec.Struct, frozen=True):
    """The rows that an account was opened for."""

    rows: int
    digest: str


def member_of(
    spec: Spec, staged: StagedInput, folder: RunFolder, bucket: Bucket, *, read_only: bool = False
) -> Member:
    """The folder keeps the names through changes that leave it the same run, as when a server moves."""
    shard, shards = shard_of(spec.options)
    with suppress(FileNotFoundError, msgspec.DecodeError):
        saved = msgspec.json.decode(folder.member.read_bytes(), type=Member)
        if saved.run.isalnum() and saved.name.isalnum() and (saved.shard, saved.shards) == (shard, shards):
            return saved
    # Not the whole input's hash, since a run stays the same when rows are appended.
    spec = replace(spec, input_digest=digest([spec.input, *_digests(staged, {1}).values()]))
    run = name = digest([spec.identity, folder.path.resolve().name])
    if spec.options.shard:
        run = digest([without_shard(spec).identity, shards])
    number = _input_number(staged, bucket, f"{ACCOUNTS}/{run}/input-", read_only=read_only)
    return Member(f"{run}{number or ''}", name, shard, shards)


def without_shard(spec: Spec) -> Spec:
    """The spec without its shard and its servers, since each shard may have a server of its own."""
    named = {name: replace(one, server="") for name, one in spec.backends.items()}
    return replace(spec, options=replace(spec.options, shard=None, server=""), backends=named)


def _input_number(staged: StagedInput, bucket: Bucket, prefix: str, *, read_only: bool) -> int:
    """Inputs with one name and first row are numbered. One that only adds rows to another has its number."""
    known: list[_Input] = []
    while content := bucket.read(f"{prefix}{len(known)}"):
        known.append(_decoded(content))
    digests = _digests(staged, {staged.row_count, *(one.rows for one in known)})
    own = frame(_Input(staged.row_count, digests[staged.row_count]))
    for number in itertools.count():
        if number == len(known):
            if read_only or bucket.create(f"{prefix}{number}", own):
                break
            known.append(_decoded(bucket.read_taken(f"{prefix}{number}")))
            if known[number].rows not in digests:
                digests |= _digests(staged, {known[number].rows})
        if digests.get(known[number].rows) == known[number].digest:
            break
    return number


def _decoded(content: bytes) -> _Input:
    """Every input fits a damaged record, since a run that is taken for a new one spends its budget again."""
    with suppress(Damaged):
        return next(read_frames(io.BytesIO(content), _Input))
    return _Input(0, blake2b().hexdigest())


def _digests(staged: StagedInput, counts: Collection[int]) -> dict[int, str]:
    """A hash of the first so many rows, for each of the counts that the input reaches."""
    hashed = blake2b()
    digests = {0: hashed.hexdigest()}
    rows = staged.rows(nulls=False)
    for count, row in enumerate(itertools.islice(rows, max(0, *counts)), 1):
        hashed.update(encode(row))
        if count in counts:
            digests[count] = hashed.hexdigest()
    return digests
