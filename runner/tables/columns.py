"""Matching the columns that a job asks for to the headers that a file has."""

import difflib
import unicodedata
from collections.abc import Collection, Mapping, Sequence

import msgspec

from ..errors import UsageError, unknown_name
from .limits import BadInput

_HEADERS_SHOWN = 12


class MissingColumn(BadInput):
    """The table lacks a column that the job needs."""


def fold(header: str) -> str:
    """A header in the form in which it is compared: without its case, spaces or underscores."""
    return "".join(unicodedata.normalize("NFKC", header).casefold().replace("_", "").split())


def headers_named(name: str, headers: Collection[str]) -> list[str]:
    """The header with this very name if there is one, or else all that differ from it only in form."""
    return [name] if name in headers else [header for header in headers if fold(header) == fold(name)]


class Columns(msgspec.Struct, frozen=True):
    """What a job reads. A tuple in `needs` means any one of; `mapping` is job's name -> file's header."""

    needs: Sequence[str | tuple[str, ...]] = ()
    optional: Sequence[str] = ()
    mapping: Mapping[str, str] = {}

    def __post_init__(self) -> None:
        for name in self.mapping:
            if self.needs and name not in self._declared:
                raise UsageError(f"--column {name}: {unknown_name('column', name, self._declared)}")

    @property
    def _declared(self) -> list[str]:
        return [*(name for need in self.needs for name in _alternatives(need)), *self.optional]

    @property
    def required(self) -> list[tuple[str, ...]]:
        """Groups of the job's names; a file must have one of each group."""
        return [*((name,) for name in self.mapping), *map(_alternatives, self.needs)]

    def missing(self, headers: Sequence[str]) -> list[tuple[str, ...]]:
        present = set(map(fold, headers))
        return [
            group
            for group in self.required
            if not any(fold(self.mapping.get(name, name)) in present for name in group)
        ]

    def match(self, headers: Sequence[str], line: int | None = None) -> dict[str, str]:
        """The header behind each of the job's names that the file has."""
        if missing := self.missing(headers):
            raise MissingColumn(self._explain(missing[0], headers), line)
        matching = {}
        for name in (*self._declared, *self.mapping):
            found = headers_named(self.mapping.get(name, name), headers)
            if len(found) > 1:
                raise BadInput(
                    f"Both {found[0]!r} and {found[1]!r} could be the column {name!r}. "
                    f"Choose one with --column {name}=HEADER.",
                    line,
                )
            if found:
                matching[name] = found[0]
        return matching

    def _explain(self, group: tuple[str, ...], headers: Sequence[str]) -> str:
        wanted = [self.mapping.get(name, name) for name in group]
        shown = ", ".join(repr(header[:40]) for header in headers[:_HEADERS_SHOWN])
        if len(headers) > _HEADERS_SHOWN:
            shown += f" and {len(headers) - _HEADERS_SHOWN} more"
        nearest = difflib.get_close_matches(wanted[0], headers, n=1)
        guess = f"Did you mean {nearest[0]!r}? " if nearest else ""
        return (
            f"Missing column {' or '.join(map(repr, wanted))}; found {shown}. {guess}"
            f"Name it in the header, or point to it with --column {group[0]}=HEADER."
        )


def _alternatives(need: str | tuple[str, ...]) -> tuple[str, ...]:
    return (need,) if isinstance(need, str) else tuple(need)


def job_view(headers: Sequence[str], matching: Mapping[str, str]) -> dict[str, str]:
    """Every name that the job sees, with the header behind it, in the file's order."""
    view = {}
    for header in headers:
        own_names = [name for name, matched in matching.items() if matched == header]
        trimmed = header.strip()
        other = header if trimmed == header or trimmed in headers else trimmed
        for name in own_names or [other]:
            view[name] = matching.get(name, header)
    return view
