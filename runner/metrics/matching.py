"""When an answer and a label say the same, however each was typed."""

import polars as pl

from ..tables.writers.values import flat_series

_TRUTHS = {"true": "1", "yes": "1", "false": "0", "no": "0"}
# Beside text, these could be grades or the letters of a multiple choice.
_INITIALS = {"t": "1", "y": "1", "f": "0", "n": "0"}
_FULL_STOP = r"([^.。 ]) ?[.。]+$"
# Only around the whole, since stars can be a rating and A* is a grade.
_WRAPPED = r"""^[*"'`“‘]+([^*"'`]+?)[*"'`”’]+$"""  # noqa: RUF001


def as_text(cells: pl.Series) -> pl.Series:
    """Null for a blank, which is NaN in a column of floats from pandas."""
    cells = cells.alias("text")  # Polars would read a name such as "^a$" as a pattern
    text = flat_series(cells.fill_nan(None) if cells.dtype.is_float() else cells).cast(pl.String)
    return text.str.strip_chars().replace("", None)


def comparable(texts: pl.Series, *, is_boolean: bool = False) -> pl.Series:
    """Each text in a form that all its spellings share."""
    key = (
        pl.col("text")
        .str.normalize("NFKC")
        .str.to_lowercase()
        .str.replace_all(r"[\s_]+", " ")
        .str.replace_all(r" ?([,:]) ?", "$1")
        .str.replace(_FULL_STOP, "$1")
        .str.replace(_WRAPPED, "$1")
        .str.replace(_FULL_STOP, "$1")
        .str.replace(r"^(-?)(\.\d+)$", "${1}0${2}")
        # Zeros at the end of a number go. Those at its start stay, since 007 is a code and not 7.
        .str.replace(r"^(-?\d+)(?:\.0+|(\.\d*[1-9])0+)$", "${1}${2}")
        .replace(_TRUTHS | _INITIALS if is_boolean else _TRUTHS)
    )
    distinct = texts.drop_nulls().unique()  # usually a handful
    keys = distinct.to_frame("text").select(key).to_series()
    return texts.replace_strict(distinct, keys, default=None, return_dtype=pl.String)
