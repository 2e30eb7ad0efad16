"""The process in which documents are converted, so that one which crashes or swells fails alone."""

import os
import resource
import select
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import msgspec

from ..cells import replace_surrogates
from ..limits import MAX_ROW_SIZE, TOO_LARGE, BadInput
from .formats import NoText, text_of

_MOST_MEMORY = 2**30
_MOST_SECONDS = 120  # of processor time, which a busy machine does not use up
_OVER_LIMITS = (
    f"The file cannot be converted within {_MOST_MEMORY >> 30} GiB of memory and {_MOST_SECONDS} s. "
    "It is damaged, or expands too far."
)


class Reading(msgspec.Struct):
    """A file's text, or why there is none."""

    text: str | None = None
    fault: str = ""
    is_sound: bool = True


def read(path: Path, encoding: str | None, verbatim: bool = False) -> Reading:
    try:
        text = text_of(path, encoding, verbatim=verbatim)
        if len(text) > MAX_ROW_SIZE:
            raise BadInput(TOO_LARGE)
    except BadInput as error:
        return Reading(None, replace_surrogates(str(error)), isinstance(error, NoText))
    return Reading(replace_surrogates(text))


class Worker:
    """Starts its process for the first document, and again after one that has ended it."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._request = b""

    def begin(self, path: Path, encoding: str | None, *, verbatim: bool) -> None:
        self._request = msgspec.json.encode((os.fsencode(path.absolute()), encoding, verbatim)) + b"\n"
        self._send()

    def _send(self) -> None:
        process = self._process = self._process or _start()
        assert process.stdin
        with suppress(BrokenPipeError):  # it was killed while idle, which `finish` finds
            process.stdin.write(self._request)
            process.stdin.flush()

    def finish(self, *, may_retry: bool = True) -> Reading:
        """Wait for the document that was begun."""
        process = self._process
        assert process
        assert process.stdout
        if (answer := process.stdout.readline()).endswith(b"\n"):
            return msgspec.json.decode(answer, type=Reading)
        status = process.wait()
        self.close()
        if status > 0:  # a missing library, say, which is no fault of this file
            raise BadInput(f"The converter does not work. To see why, run: python -m {__name__}")
        if status == -signal.SIGKILL and may_retry:  # the system lacked memory, perhaps for other documents
            self._send()
            return self.finish(may_retry=False)
        return Reading(None, _OVER_LIMITS, is_sound=False)

    def close(self) -> None:
        if self._process:
            with suppress(BrokenPipeError), self._process:
                self._process.kill()
            self._process = None


def _start() -> "subprocess.Popen[bytes]":
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1", "RAYON_NUM_THREADS": "1"},  # each reserves memory
        start_new_session=True,  # Ctrl-C is for the run to handle
    )


def _exit_with_run() -> None:
    """A run that is interrupted or killed must not leave a long conversion behind."""
    requests = select.poll()
    requests.register(sys.stdin, select.POLLHUP)
    requests.poll()
    os._exit(0)


def _serve() -> None:
    from . import mail, office, pdf  # noqa: F401 - a library that does not load must not pass for a bad file

    threading.Thread(target=_exit_with_run, daemon=True).start()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # macOS has no such limit
        resource.setrlimit(resource.RLIMIT_DATA, (_MOST_MEMORY, _MOST_MEMORY))
    for line in sys.stdin.buffer:
        name, encoding, verbatim = msgspec.json.decode(line, type=tuple[bytes, str | None, bool])
        signal.setitimer(signal.ITIMER_PROF, _MOST_SECONDS)
        try:
            reading = read(Path(os.fsdecode(name)), encoding, verbatim)
        except MemoryError:
            reading = Reading(None, _OVER_LIMITS, is_sound=False)
        except BaseException as error:  # a Rust library's panic is no Exception
            reading = Reading(None, f"The file cannot be read: {error!r}", is_sound=False)
        sys.stdout.buffer.write(msgspec.json.encode(reading) + b"\n")
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve()
