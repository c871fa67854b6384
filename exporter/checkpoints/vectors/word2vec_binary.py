"""word2vec's binary form: a `rows dim` line, then for each word its bytes, a space and little-endian float32s."""

import re
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from kvexport.checkpoints.checkpoint import BLOCK_BYTES, Checkpoint, KeyedRows, Stream, Table
from kvexport.checkpoints.columns.compression import compression_of, decompressed_head, open_decompressed
from kvexport.checkpoints.columns.parts import table_name
from kvexport.checkpoints.columns.sheet import batched
from kvexport.checkpoints.columns.text import CONTROL, TextFile
from kvexport.checkpoints.files import Location
from kvexport.checkpoints.options import ReadOptions
from kvexport.errors import CheckpointError

MAX_WORD = 1 << 16  # Bytes.
_HEADER = re.compile(r"[ \t]*([0-9]{1,12})[ \t]+([1-9][0-9]{0,5})[ \t\r]*")
_FLOAT = np.dtype("<f4")
_NOT_IN_WORDS = re.compile(rb"[\x00-\x08\n\x0e-\x19]")
_MORE_OF_WORD = re.compile(rb"[^\x00-\x20]{1,64} ")
_USUAL_SIZES = (1e-12, 1e6)
_TEXT_VALUES = re.compile(r"(?:[ \t]+[-+.,0-9eE]+){1,2}[ \t\r]*$|(?:[ \t]+[-+.,0-9eE]+){4}")


def recognise(source: Location) -> bool:
    header, _, body = decompressed_head(source, 4096).decode(errors="replace").partition("\n")
    lines = [line for line in body.split("\n") if line.strip()]
    textual = sum(bool(_TEXT_VALUES.search(line)) for line in lines) * 2 >= len(lines)
    return bool(_HEADER.fullmatch(header)) and not textual and bool("\ufffd" in body or CONTROL.search(body))


def read(source: Location, options: ReadOptions) -> Checkpoint:
    from kvexport.checkpoints.columns.keys import as_keys, stated_key_type  # Late, as these need pyarrow.

    header = _HEADER.fullmatch(decompressed_head(source, 64).partition(b"\n")[0].decode("latin-1"))
    if header is None:
        raise CheckpointError(f"{source} does not begin with word2vec's line of two numbers, rows and width")
    rows, dim, name = int(header[1]), int(header[2]), table_name(source)
    if not compression_of(source):
        source.require(header.end(), rows * (dim * _FLOAT.itemsize + 1), f"{rows} vectors of {dim} values")
    text, key_type, width = TextFile(source, options.encoding), stated_key_type(options, name) or "string", dim * 4

    def blocks() -> Iterator[KeyedRows]:
        with open_decompressed(source) as data:
            data.readline()
            for batch in batched(enumerate(_records(source, data, rows, width), 1), BLOCK_BYTES // (width + 256) + 1):
                words = [_word(written, row, text) for row, (written, _) in batch]
                values = np.frombuffer(b"".join(vector for _, (_, vector) in batch), _FLOAT).astype(np.float32)
                yield KeyedRows(as_keys(words, lambda _: str(source), key_type), values.reshape(-1, dim))

    table = Table(name, np.dtype(np.float32), dim, key_type, [Stream(rows, blocks, keep="first")])
    return Checkpoint("word vectors (binary)", [table], [source])


def _word(written: bytes, row: int, text: TextFile) -> str:
    if _NOT_IN_WORDS.search(written):
        raise CheckpointError(
            f"{text.file}: word {row} is {written[:60]!r}, which is not text. The file is damaged, or an earlier "
            "word holds a space, which this format cannot mark; save the vectors as text"
        )
    try:
        return written.decode(text.encoding)
    except UnicodeDecodeError as error:
        raise text.undecodable(f"{text.file}: word {row}", error) from error


def _end_of_word(buffer: bytes, first_space: int, width: int) -> int:
    """The format cannot mark a space within a word. But floats that are read from the wrong byte have wild sizes."""
    space = first_space
    while 0 <= space < min(len(buffer) - width, first_space + MAX_WORD // 2):
        sizes = np.abs(np.frombuffer(buffer, _FLOAT, width // _FLOAT.itemsize, space + 1))
        if ((sizes == 0) | ((sizes > _USUAL_SIZES[0]) & (sizes < _USUAL_SIZES[1]))).all():
            return space
        if not (more := _MORE_OF_WORD.match(buffer, space + 1)):
            break
        space = more.end() - 1
    return first_space


def _records(source: Location, data: BinaryIO, rows: int, width: int) -> Iterator[tuple[bytes, bytes]]:
    buffer, start = b"", 0
    for row in range(rows):
        if len(buffer) - start <= 2 * MAX_WORD + width:
            buffer, start = buffer[start:] + data.read(BLOCK_BYTES), 0
        space = buffer.find(b" ", start, start + MAX_WORD)
        if _MORE_OF_WORD.match(buffer, space + 1):
            space = _end_of_word(buffer, space, width)
        end = space + 1 + width
        if space < 0 or end > len(buffer):
            raise CheckpointError(
                f"{source}: its header promises {rows} words, but only {row} are whole. "
                "It is truncated or damaged; copy or save it again"
            )
        yield buffer[start:space].lstrip(b"\n"), buffer[space + 1 : end]  # Only some writers end a row with \n.
        start = end
    if (buffer[start:] + data.read(MAX_WORD)).strip():
        raise CheckpointError(f"{source} goes on after the {rows} words that its header promises; save it again")
