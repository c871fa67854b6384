"""The files in which tokenizers keep their tokens. They know more than a plain list: added and unknown tokens."""

import re
from contextlib import suppress
from dataclasses import replace

import msgspec

from kvexport.checkpoints.columns.records import Records
from kvexport.checkpoints.columns.text import TextFile
from kvexport.checkpoints.vocabularies.lines import Lines
from kvexport.checkpoints.vocabularies.reading import Reading
from kvexport.errors import CheckpointError

MAX_CHARACTERS = 128 << 20
_TOKENIZER = re.compile(r'"added_tokens"\s*:\s*\[|"model"\s*:\s*\{')
_ADDED = "added_tokens.json"
_BERT_TOKENS = ("[UNK]", "[CLS]", "[SEP]")
_FAIRSEQ_FILE = re.compile(r"dict(\.[\w-]+)*\.txt")
_FAIRSEQ_TOKENS = {"<s>": 0, "<pad>": 1, "</s>": 2, "<unk>": 3}


class _AddedToken(msgspec.Struct):
    id: int
    content: str


class _Model(msgspec.Struct):
    vocab: dict[str, int] | list[tuple[str, float]]  # Unigram's is a list, with scores.
    unk_token: str | None = None
    unk_id: int | None = None


class _Tokenizer(msgspec.Struct):
    model: _Model
    added_tokens: list[_AddedToken] = []


def tokenizer_in(text: TextFile) -> Reading | None:
    """Hugging Face's tokenizer.json, or BERT's vocab.txt."""
    if text.file.name == "vocab.txt" and all(token in text.sample for token in _BERT_TOKENS):
        lines = Lines(text, "between")
        return Reading(lines, lines.columns[0], is_padded=True, unknown_row=text.sample.index("[UNK]"))
    if _TOKENIZER.search(text.head):
        with suppress(msgspec.DecodeError):
            tokenizer = msgspec.json.decode(_whole(text), type=_Tokenizer)
            vocab, model = tokenizer.model.vocab, tokenizer.model
            rows = vocab if isinstance(vocab, dict) else {token: row for row, (token, _) in enumerate(vocab)}
            rows |= {token.content: token.id for token in tokenizer.added_tokens}
            sheet = Records.of(str(text.file), rows)
            unknown_row = model.unk_id if model.unk_token is None else rows.get(model.unk_token)
            return Reading(sheet, sheet.columns[0], sheet.columns[1], is_padded=True, unknown_row=unknown_row)
    return None


def with_added_tokens(text: TextFile, readings: list[Reading]) -> list[Reading]:
    """Those that Hugging Face saves beside a vocabulary, or that fairseq puts before its dictionary."""
    if _FAIRSEQ_FILE.fullmatch(text.file.name):
        lists = [one for one in readings if not one.rows and len(one.sheet.columns) == 2 and one.ids.position == 0]
        return [replace(r, first_row=4, added=_FAIRSEQ_TOKENS, unknown_row=3, trust="stated") for r in lists] + readings
    if text.file.name not in ("vocab.json", "vocab.txt") or not (file := text.file.parent / _ADDED).is_file():
        return readings
    try:
        added = msgspec.json.decode(_whole(TextFile(file)), type=dict[str, int])
    except msgspec.DecodeError as error:
        raise CheckpointError(f"{file} does not give each token's row ({error!s:.100}); copy it again") from error
    return [replace(reading, added=added, added_from=[file]) for reading in readings]


def _whole(text: TextFile) -> str:
    with text.open() as file:
        if len(content := file.read(MAX_CHARACTERS)) == MAX_CHARACTERS:
            raise CheckpointError(f"{text.file} is past the limit of {MAX_CHARACTERS:,} characters for a tokenizer")
    return content
