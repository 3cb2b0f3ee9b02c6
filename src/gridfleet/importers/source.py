"""One input of `gridfleet import`: its text, lines or JSON records, gzipped or not."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TextIO

from gridfleet.common.errors import BadInput

MAX_CHARACTERS = 20 * 10**9
"""Of one file, after decompression."""
MAX_RECORD = 4_000_000
"""The most characters in one line or JSON record."""

_GZIP_MAGIC = b"\x1f\x8b"
_CHUNK = 1 << 18
# FTS ended each raw message with the byte 0x04.
_BETWEEN_RECORDS = re.compile(r"[\s,\[\]\x04\ufeff]*")


class Source:
    def __init__(self, path: Path, on_progress: Callable[[int], None] = lambda _: None) -> None:
        """`on_progress` is told how many of the file's bytes have been read."""
        self.path = path
        self._on_progress = on_progress

    def error(self, line: int | None, problem: str) -> BadInput:
        return BadInput(f"{self.path}: {f'line {line:,}: ' if line else ''}{problem}")

    @cached_property
    def head(self) -> str:
        """The start of its text, by which its kind is recognised."""
        return next(self._chunks(), "")

    @cached_property
    def first_record(self) -> dict[str, Any]:
        """Its first JSON record. Empty if it does not begin with one."""
        if not re.match(r"[\s\[]*\{", self.head):
            return {}
        return next(self.records())[1]

    def text(self) -> str:
        """All of a file that is small, such as a configuration."""
        text = ""
        for chunk in self._chunks():
            text += chunk
            if len(text) > MAX_RECORD:
                raise self.error(None, f"is larger than the limit of {MAX_RECORD // 10**6} MB")
        return text

    def lines(self) -> Iterator[tuple[int, str]]:
        """Each line with its number, and without its end."""
        number, rest = 1, ""
        for chunk in self._chunks():
            *whole, rest = (rest + chunk).split("\n")
            yield from enumerate(whole, start=number)
            number += len(whole)
            if len(rest) > MAX_RECORD:
                raise self._too_long(number)
        if rest:
            yield number, rest

    def records(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """Each JSON object with its first line. They follow one another, or are in an array."""
        decode, chunks = json.JSONDecoder().raw_decode, self._chunks()
        text, start, line, ended = "", 0, 1, False
        while True:
            begins = _BETWEEN_RECORDS.match(text, start).end()  # type: ignore[union-attr]
            line += text.count("\n", start, begins)
            start = begins
            try:
                record, end = decode(text, start)
            except (ValueError, RecursionError) as error:
                # A record that is only incomplete has no line end after the place of its error.
                place = getattr(error, "pos", start)
                if ended and start == len(text):
                    return
                if ended or text[place:].strip().count("\n"):
                    raise self._not_json(error, text, start, line) from None
                if len(text) - start > MAX_RECORD:
                    raise self._too_long(line) from None
                chunk = next(chunks, "")
                text, start, ended = text[start:] + chunk, 0, not chunk
                continue
            if not isinstance(record, dict):
                raise self.error(line, f"{text[start:end]!r:.40} is not a JSON object")
            yield line, record
            line += text.count("\n", start, end)
            start = end

    def _not_json(self, error: Exception, text: str, start: int, line: int) -> BadInput:
        if not isinstance(error, json.JSONDecodeError):
            return self.error(line, "has a record that is nested too deeply, or too long a number")
        if text.startswith("{", start) and (
            "\n" not in text[start:].rstrip() or not text[error.pos :].strip().count("\n")
        ):
            return self.error(line, "the last record is cut off or damaged; delete it")
        line += text.count("\n", start, error.pos)
        return self.error(line, f"is not JSON: {error.msg.removesuffix(' at').lower()}")

    def _too_long(self, line: int) -> BadInput:
        return self.error(line, f"is longer than the limit of {MAX_RECORD // 10**6} MB")

    def _chunks(self) -> Iterator[str]:
        characters = lines = 0
        try:
            with self._open() as (file, position):
                for chunk in iter(partial(file.read, _CHUNK), ""):
                    characters += len(chunk)
                    if characters > MAX_CHARACTERS:
                        limit = f"the limit of {MAX_CHARACTERS // 10**9} GB of text"
                        raise self.error(lines + 1, f"passes {limit}; split the file")
                    lines += chunk.count("\n")
                    self._on_progress(position())
                    yield chunk
        except UnicodeDecodeError as error:
            line = lines + error.object.count(b"\n", 0, error.start) + 1
            raise self.error(None, f"is not UTF-8 text, at or after line {line:,}") from None
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            problem = "is cut off" if isinstance(error, EOFError) else f"is damaged ({error})"
            where = f"at or after line {lines + 1:,}"
            raise self.error(None, f"the gzip file {problem}, {where}") from None
        except OSError as error:
            raise self.error(None, str(error.strerror)) from None

    @contextmanager
    def _open(self) -> Iterator[tuple[TextIO, Callable[[], int]]]:
        if not self.path.is_file():
            raise self.error(None, "is not a file" if self.path.exists() else "no such file")
        with self.path.open("rb") as raw:
            binary = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(_GZIP_MAGIC) else raw
            with io.TextIOWrapper(binary, encoding="utf-8-sig") as file:
                yield file, raw.tell
