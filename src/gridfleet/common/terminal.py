"""Standard output and error: text cannot control the terminal, and a closed pipe is no error.

Names, keys and statuses come from files and clients, and may hold escape sequences. Once
`protect_streams` has run, everything written to `sys.stdout` and `sys.stderr` is escaped. Code that
adds colours escapes its text first, and writes to `verbatim(stream)`.
"""

import io
import os
import re
import sys
from collections.abc import Iterable
from typing import Any, TextIO, cast

from gridfleet.common.errors import RunFailed

_UNSAFE = re.compile(
    r"""(?!\r\n)[\x00-\x08\x0b-\x1f\x7f-\x9f]  # control characters, but for tabs and ends of lines
    | [\u202a-\u202e\u2066-\u2069]             # changes of writing direction
    | [\ud800-\udfff]                          # bytes of a file's name that are not UTF-8
    """,
    re.VERBOSE,
)


def escape(text: str) -> str:
    r"""Spells out what a terminal would act on, as in `\x1b`."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)


def protect_streams() -> None:
    """For the rest of the process, so that it covers the traceback of a crash too."""
    sys.stdout = cast(TextIO, _EscapingStream(_Stream(sys.stdout, holds_results=True)))
    sys.stderr = cast(TextIO, _EscapingStream(_Stream(sys.stderr, holds_results=False)))


def verbatim(stream: TextIO) -> TextIO:
    """The same stream, without the escaping."""
    return cast(TextIO, stream.inner) if isinstance(stream, _EscapingStream) else stream


class _Stream:
    """Drops its output once the reader has gone, so a command goes on to its own exit status.

    Results that are lost in any other way, as on a full disk, make `flush` raise `RunFailed`.
    """

    def __init__(self, inner: TextIO | None, *, holds_results: bool) -> None:
        self._inner = inner or open(os.devnull, "w")  # noqa: PTH123, SIM115  # None after `>&-`
        if isinstance(self._inner, io.TextIOWrapper):
            self._inner.reconfigure(errors="backslashreplace")  # its encoding may be ASCII
        self._holds_results = holds_results
        self._dropping = False
        self._unreported: OSError | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def write(self, text: str) -> int:
        try:
            self._inner.write(text)
        except OSError as error:
            self._drop_output(error)
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        """It stops with the reader, so `history | head` does not format the whole history."""
        for line in lines:
            self.write(line)
            if self._dropping:
                break

    def flush(self) -> None:
        try:
            self._inner.flush()
        except OSError as error:
            self._drop_output(error)
        lost, self._unreported = self._unreported, None
        if lost:
            raise RunFailed(f"cannot write the output: {lost.strerror}")

    def _drop_output(self, error: OSError) -> None:
        self._dropping = True
        with open(os.devnull, "w") as nowhere:  # noqa: PTH123
            os.dup2(nowhere.fileno(), self._inner.fileno())
        if self._holds_results and not isinstance(error, ConnectionError):
            self._unreported = error


class _EscapingStream:
    def __init__(self, inner: _Stream) -> None:
        self.inner = inner

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)

    def write(self, text: str) -> int:
        self.inner.write(escape(text))
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.inner.writelines(map(escape, lines))
