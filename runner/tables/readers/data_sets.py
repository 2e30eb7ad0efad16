"""Folders laid out as Hugging Face's `datasets` expects: splits, and images with their labels or metadata."""

import os
import re
from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import Any

from msgspec.structs import replace

from ..columns import Columns, fold
from ..documents.formats import is_media
from .chunks import Chunk, Chunks, ReadOptions
from .files import FileReader

_SHARD = re.compile(r"(\w+)-\d{5}-of-\d{5}.*")
_SEPARATORS = re.compile(r"[-._ 0-9]+")
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "dev", "val"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_FILE_COLUMN = re.compile(r"(.+_)?file_names?")


def splits_of(names: Sequence[PurePath], *, is_saved: bool = False) -> list[str]:
    """The split of each file, by its path from the root. Empty unless all have one, and not all the same."""
    splits = [name.parts[0] if is_saved else _split_of(name) for name in names]
    return splits if all(splits) and len(set(splits)) > 1 else []


def _split_of(name: PurePath) -> str:
    if name.parent.name == "data" and (shard := _SHARD.fullmatch(name.name)):
        return shard[1]
    words = (word for part in name.parts for word in _SEPARATORS.split(part))
    return next((_SPLITS[word] for word in words if word in _SPLITS), "")


def image_columns(names: list[str], columns: Columns) -> dict[str, list[str]]:
    """What a folder of images says of each by where it lies, as in `train/cat/1.png`."""
    paths = list(map(Path, names))
    if not all(map(is_media, paths)):
        return {}
    added = {"image": names} if _asks_for(columns, "image") else {}
    if splits := splits_of([path.parent for path in paths]):
        added["split"] = splits
    depth = 2 if splits else 1
    # Any folder has subfolders, so without splits their names are labels only to a job that reads them.
    if all(len(path.parts) > depth for path in paths) and (splits or _asks_for(columns, "label")):
        added["label"] = [path.parent.name for path in paths]
    return added


def _asks_for(columns: Columns, header: str) -> bool:
    return any(fold(columns.mapping.get(name, name)) == header for one in columns.required for name in one)


def shard_readers(files: Sequence[Path], root: Path, options: ReadOptions) -> list[FileReader]:
    """Readers for the tables that were found in the absolute folder `root`."""
    names = [Path(os.path.relpath(file.parent.resolve() / file.name, root)) for file in files]
    splits = splits_of(names, is_saved=(root / "dataset_dict.json").is_file()) or [""] * len(files)
    return [
        _DataSetReader(file, name.parent if name.stem == "metadata" else None, split, options)
        for file, name, split in zip(files, names, splits, strict=True)
    ]


class _DataSetReader(FileReader):
    """Adds `split`. In a metadata file, which lies in `home`, it makes file names lead from the root."""

    def __init__(self, file: Path, home: Path | None, split: str, options: ReadOptions) -> None:
        self._home, self._split = home, split
        self._adds_image = home is not None and _asks_for(options.columns, "image")
        if self._adds_image or (split and _asks_for(options.columns, "split")):
            options = replace(options, columns=Columns())  # they are matched once all are there
        super().__init__(file, str(file), options, shard=True)

    def chunks(self) -> Chunks:
        for chunk in super().chunks():
            if isinstance(chunk, Chunk):
                yield Chunk(chunk.lines, chunk.columns | self._changes(chunk.columns, len(chunk.lines)))
            else:
                import polars as pl

                changes = self._changes(chunk.to_dict(), chunk.height)
                yield chunk.with_columns(pl.Series(name, cells) for name, cells in changes.items())

    def _changes(self, columns: dict[str, Any], count: int) -> dict[str, Any]:
        changes, present = {}, set(map(fold, columns))
        if self._home is not None:
            for header in filter(_FILE_COLUMN.fullmatch, columns):
                changes[header] = list(map(self._from_root, list(columns[header])))
        if self._adds_image and "file_name" in changes and "image" not in present:
            changes["image"] = changes["file_name"]
        if self._split and "split" not in present:
            changes["split"] = [self._split] * count
        return changes

    def _from_root(self, cell: Any) -> Any:
        if isinstance(cell, list) or hasattr(cell, "to_list"):
            return list(map(self._from_root, cell))
        if not (cell and isinstance(cell, str) and self._home and self._home.parts) or "://" in cell:
            return cell
        # Some write the path from the root already.
        return cell if cell.startswith(f"{self._home}/") else str(self._home / cell)
