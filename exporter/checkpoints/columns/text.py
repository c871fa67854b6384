"""A text file, whatever its compression, encoding and line ends."""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, islice
from typing import TextIO

from kvexport.checkpoints.columns.compression import decompressed_head, open_decompressed
from kvexport.checkpoints.columns.syntax import is_whole
from kvexport.checkpoints.files import Location
from kvexport.errors import CheckpointError, OptionError

MAX_LINE = 4 << 20  # Characters.
MAX_COLUMNS = 1 << 17
BLOCK_CHARACTERS = 4 << 20
SAMPLE_LINES = 2000  # NumPy prints a row over hundreds of lines.
SAMPLE_CHARACTERS = 256 << 10
ENDS = "\n\x1a"  # DOS tools end a file with Ctrl-Z.
UNMARKED = "If it is UTF-16 or UTF-32 text without a byte-order mark, pass --encoding, such as utf-16-le"
CONTROL = re.compile(r"[\x00\x03-\x08\x0e-\x19]")  # Hive parts its cells with Ctrl-A, and a list with Ctrl-B.
_BETWEEN = re.compile(r"[\s,;|\[\]()]+")
_MARKS = {  # UTF-32's marks begin like UTF-16's, so they come first.
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
    "utf-8-sig": (codecs.BOM_UTF8,),
}


def quoted(text: str) -> str:
    """Users' text, short and safe for a message."""
    return repr(text if len(text) <= 60 else text[:57] + "...")


@dataclass(frozen=True)
class TextFile:
    file: Location
    stated_encoding: str | None = None

    @cached_property
    def encoding(self) -> str:
        head, stated = decompressed_head(self.file, 4), self.stated_encoding or "utf-8"
        try:
            "a".encode(stated)
        except LookupError:
            raise OptionError(f"--encoding {stated!r} is not an encoding; try utf-8, cp1252 or utf-16") from None
        return next((name for name, marks in _MARKS.items() if head.startswith(marks)), stated)

    @contextmanager
    def open(self, errors: str | None = None, newline: str | None = None) -> Iterator[TextIO]:
        with open_decompressed(self.file) as data, io.TextIOWrapper(data, self.encoding, errors, newline) as text:
            try:
                yield text
            except UnicodeDecodeError as error:
                with self.open("replace") as again:
                    line = next((number for number, line in enumerate(self.lines(again), 1) if "\ufffd" in line), 1)
                raise self.undecodable(self.at(line), error) from error
            except UnicodeError as error:
                raise CheckpointError(f"{self.file}: {error}; pass --encoding {self.encoding}-le or -be") from error

    def batches(self, text: TextIO, count: int) -> Iterator[list[str]]:
        """The rest of the open file's lines, with their ends."""
        while lines := list(islice(iter(partial(text.readline, MAX_LINE), ""), count)):
            if max(map(len, lines)) == MAX_LINE:
                raise CheckpointError(f"{self.file} has a line of over {MAX_LINE:,} characters; write a row a line")
            yield lines

    def lines(self, text: TextIO, ahead: int = 1) -> Iterator[str]:
        return (line.rstrip(ENDS) for lines in self.batches(text, ahead) for line in lines)

    @cached_property
    def head(self) -> str:
        """The first characters, to judge the file by; none if this is not text."""
        head = decompressed_head(self.file, 1024).decode(self.encoding, "replace")
        return "" if len(CONTROL.findall(head)) > len(head) / 100 else head

    @property
    def looks_like_json(self) -> bool:
        return re.match(r'\s*(?:\{\s*"|\[\s*[-0-9"{\[])', self.head) is not None

    @cached_property
    def sample(self) -> list[str]:
        """The first lines, to judge the file by; none if this is not text. No key or value is taken from them."""
        sample, size = list[str](), 0
        if self.head:
            with self.open("replace") as text:
                for line in self.lines(text):
                    sample.append(line)
                    size += len(line)
                    if len(sample) == SAMPLE_LINES or (size > SAMPLE_CHARACTERS and len(sample) >= 8):
                        break
        return sample

    def undecodable(self, where: str, error: UnicodeDecodeError) -> CheckpointError:
        return CheckpointError(
            f"{where} is not valid {self.encoding}, in {error.object[max(0, error.start - 12) : error.end + 4]!r}. "
            "Pass --encoding with the file's own, such as cp1252, or copy it again if it is damaged"
        )

    def at(self, line: int) -> str:
        return f"{self.file}, line {line}"


class TextRow(TextFile):
    """Numbers on one line of any length, or as NumPy prints them, read as if each had a line."""

    @property
    def fits(self) -> bool:
        *cells, _ = _BETWEEN.split(self.head.lstrip(" [(") + " " * (len(self.head) < 1024))
        if len(cells) < 3 or not all(map(is_whole, cells)):
            return False
        if self.head.count("[") == self.head.startswith("[") == 1:
            return True
        with self.open() as text:
            while (part := text.readline(MAX_LINE)) and not part.endswith("\n"):
                pass
            return not text.read(MAX_LINE).strip()

    def batches(self, text: TextIO, count: int) -> Iterator[list[str]]:
        rest = ""
        for chunk in chain(iter(partial(text.read, 16 * count), ""), " "):
            *cells, rest = _BETWEEN.split(rest + chunk)
            if len(rest) > MAX_LINE:
                raise CheckpointError(f"{self.file} has a cell of over {MAX_LINE:,} characters; write an id a line")
            yield list(filter(None, cells))
