"""Files that are each one row, with the file's `path` and its `text`."""

import os
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

from ..cells import replace_surrogates
from ..documents.conversions import Conversions
from ..documents.worker import Reading
from .chunks import Chunks, ReadOptions, Record, record_chunks
from .data_sets import image_columns

HEADERS = ("path", "text")


class DocumentReader:
    def __init__(self, files: Sequence[Path], folder: Path, options: ReadOptions) -> None:
        """Read `files`, all of which are inside the absolute `folder`."""
        self._files, self._folder, self._options = files, folder, options
        self.faults: dict[int, str] = {}  # why a row must fail, by its position among the files

    def location(self, line: int | None) -> str:
        return str(self._folder if line is None else self._files[line - 1])

    def chunks(self) -> Chunks:
        real_folder, options = self._folder.resolve(), self._options
        names = [os.path.relpath(file.parent.resolve() / file.name, real_folder) for file in self._files]
        added = {} if options.verbatim else image_columns(names, options.columns)
        matching = options.columns.match([*HEADERS, *added])  # before any file is read
        return record_chunks(self._records(names, added, reads_text="text" in matching.values()))

    def _records(
        self, names: list[str], added: dict[str, list[str]], *, reads_text: bool
    ) -> Iterator[Record]:
        options = self._options
        needs_text = bool(options.columns.missing(["path", *added]))
        may_read_text = reads_text or not options.columns.required
        files = [
            (file, name in options.verbatim_files) for file, name in zip(self._files, names, strict=True)
        ]
        with closing(Conversions(options.scratch, options.begun_copy, options.encoding)) as conversions:
            for index, (name, reading) in enumerate(zip(names, conversions.readings(files), strict=True)):
                if (shown := replace_surrogates(name)) != name:
                    reading = Reading(None, "The file's name is not valid UTF-8. Rename it.", is_sound=False)
                if reading.fault and (needs_text or (may_read_text and not reading.is_sound)):
                    self.faults[index] = reading.fault
                row = {"path": shown, "text": reading.text}
                row |= {header: cells[index] for header, cells in added.items()}
                yield index + 1, len(name) + len(reading.text or ""), row
