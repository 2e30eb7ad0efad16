"""Reading a text file, by lines or by blocks, with a fault that names the line."""

import io
import json
from collections.abc import Iterator
from functools import partial

from .limits import MAX_ROW_SIZE, TOO_LARGE, BadInput


def open_text(file: io.BufferedReader) -> io.TextIOWrapper:
    """UTF-8, UTF-16 or UTF-32, with or without a byte-order mark. Line ends are left as they are."""
    return io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), newline="")


def lines_of(text: io.TextIOWrapper) -> Iterator[str]:
    number = 0
    try:
        for number, line in enumerate(iter(partial(text.readline, MAX_ROW_SIZE + 1), ""), 1):
            if len(line) > MAX_ROW_SIZE:
                raise BadInput(TOO_LARGE, number)
            yield line
    except UnicodeDecodeError as error:
        raise undecodable(error, number + 1) from None


def undecodable(error: UnicodeDecodeError, line: int) -> BadInput:
    """`line` is where the block that failed begins."""
    before = error.object[: error.start].decode(error.encoding, "replace")
    return BadInput(
        f"The text is not valid {error.encoding.upper()} (byte 0x{error.object[error.start]:02X}). "
        'Save the file as UTF-8; Excel calls it "CSV UTF-8".',
        line + count_line_ends(before),
    )


def count_line_ends(text: str) -> int:
    return text.count("\n") or text.count("\r")
