"""Telling the kind and the length of audio and video."""

import re
from collections import Counter
from typing import IO

from ...backends.faults import BadPrompt

SNIFFED_BYTES = 12
_TAG_HEADER_BYTES = 10
# How a file starts, FFmpeg's name for its format, and its types as audio and as video. FFmpeg is not left to
# guess, as some of its formats are lists of other files and addresses.
_FORMATS = [
    (rb"(RIFF|RF64)....WAVE", "wav", "audio/wav", ""),
    (rb"FORM....AIF[FC]", "aiff", "audio/aiff", ""),
    (rb"fLaC", "flac", "audio/flac", ""),
    (rb"OggS", "ogg", "audio/ogg", "video/ogg"),
    (rb"\xff[\xf0\xf1\xf8\xf9]", "aac", "audio/aac", ""),
    (rb"ID3|\xff[\xe2\xe3\xf2\xf3\xfa\xfb]", "mp3", "audio/mpeg", ""),
    (rb"....(ftypqt|moov|mdat|wide)", "mov", "audio/mp4", "video/quicktime"),
    (rb"....ftyp(?!hei|hev|mif|msf|avi)", "mov", "audio/mp4", "video/mp4"),  # HEIC and AVIF start alike
    (rb"\x1a\x45\xdf\xa3", "matroska", "audio/webm", "video/webm"),
    (rb"RIFF....AVI ", "avi", "", "video/avi"),
    (rb"\x00\x00\x01\xba", "mpeg", "", "video/mpeg"),
]


def is_recording(start: bytes) -> bool:
    return _format_of(start) is not None


def type_and_seconds(file: IO[bytes], label: str) -> tuple[str, float]:
    """A recording's type and length. The length is measured, since a header may only guess at it."""
    import av

    file.seek(0)
    start = file.read(SNIFFED_BYTES)
    file.seek(_tag_length(start))  # AAC and FLAC may have MP3's tag
    found = _format_of(file.read(SNIFFED_BYTES)) or _format_of(start)
    assert found
    name, audio_type, video_type = found
    file.seek(0)
    played: Counter[int] = Counter()  # by stream, in its own unit of time
    last_starts: Counter[int] = Counter()
    try:
        with av.open(file, "r", name) as container:
            cover_art = av.stream.Disposition.attached_pic
            videos = [one for one in container.streams.video if not one.disposition & cover_art]
            streams = [*videos, *container.streams.audio]
            for packet in container.demux(tuple(streams)) if streams else ():
                index = packet.stream_index
                played[index] += packet.duration or 0
                last_starts[index] = max(last_starts[index], packet.pts or 0)
            lengths = [float(played[one.index] * (one.time_base or 0)) for one in streams]
            # A still screen or a muted microphone leaves gaps between packets.
            last_start = max(
                (float(last_starts[one.index] * (one.time_base or 0)) for one in streams), default=0
            )
            lengths.append(last_start - (container.start_time or 0) / av.time_base)
            if videos:  # which may hold their last picture
                lengths.append((container.duration or 0) / av.time_base)
    except (av.FFmpegError, OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise BadPrompt(f"{label} cannot be read as audio or video: {cause}") from None
    mime, seconds = video_type if videos else audio_type, max(lengths)
    if not (mime and seconds > 0):
        raise BadPrompt(f"{label} has nothing to play")
    return mime, seconds


def _tag_length(start: bytes) -> int:
    """The length of the ID3 tag that a file starts with, if any. Its header states it in 7-bit digits."""
    if not start.startswith(b"ID3"):
        return 0
    return _TAG_HEADER_BYTES + sum(digit << 7 * place for place, digit in enumerate(reversed(start[6:10])))


def _format_of(start: bytes) -> tuple[str, str, str] | None:
    return next((one[1:] for one in _FORMATS if re.match(one[0], start, re.DOTALL)), None)
