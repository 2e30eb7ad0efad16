"""The rows that have an expensive answer, as a byte for each row of the input.

Appended rows, or a failure that heals, move a cascade's cut. What was paid for stays in the table.
"""

from collections.abc import Sequence
from pathlib import Path

from ...spec.code import is_built_in, source_part
from ...spec.spec import Spec
from ...tables.writing import replacing
from ..folder.run_folder import RunFolder


def read_paid_rows(folders: Sequence[RunFolder], spec: Spec, row_count: int) -> bytearray:
    """The rows that have an expensive answer in any of the run folders."""
    paid = 0
    for folder in folders:
        pattern = "paid-*" if is_built_in(spec) else cascade_file(folder, spec, "paid").name
        for file in folder.cascade.glob(pattern):
            paid |= int.from_bytes(file.read_bytes(), "little")
    return bytearray(paid.to_bytes(row_count, "little"))


def write_paid_rows(folder: RunFolder, spec: Spec, paid: bytearray) -> None:
    folder.cascade.mkdir(exist_ok=True)
    with replacing(cascade_file(folder, spec, "paid")) as draft:
        draft.write_bytes(paid)


def cascade_file(folder: RunFolder, spec: Spec, name: str) -> Path:
    return folder.cascade / f"{name}-{source_part(spec.code_digest)}"  # edited code may ask anew
