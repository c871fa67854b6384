"""The `.ini` model description, read as NNTrainer's iniparser does."""

from __future__ import annotations

import configparser
import re
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from kvexport.checkpoints.columns.compression import compression_of
from kvexport.checkpoints.columns.text import TextFile, quoted
from kvexport.checkpoints.files import Location
from kvexport.errors import CheckpointError

MAX_BYTES = 4 << 20
MAX_FILES = 64
_NOT_LAYERS = {"model", "optimizer", "learningratescheduler", "dataset", "train_set", "valid_set", "test_set"}
_VALUE = re.compile(r"""\s*(?:"([^"]*)"|'([^']*)'|([^;#]*))""")


class Shape(NamedTuple):
    """Of one sample. NNTrainer numbers these axes 1, 2 and 3, after the batch."""

    channels: int
    height: int
    width: int

    def along(self, axis: int) -> int:
        return self[axis - 1]

    def resized(self, axis: int, size: int) -> Shape:
        return self._replace(**{self._fields[axis - 1]: size})


@dataclass(frozen=True)
class Section:
    file: Location
    name: str
    values: dict[str, str] = field(default_factory=dict)

    def fault(self, cause: str) -> CheckpointError:
        return CheckpointError(f"{self.file}: section {quoted(self.name)} {cause}")

    def text(self, key: str, default: str | None = None) -> str:
        value = self.values.get(key, default)
        if value is None:
            raise self.fault(f"has no {key}")
        return value.lower()

    def items(self, key: str) -> list[str]:
        return [item.strip() for item in self.text(key, "").split(",") if item.strip()]

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.text(key, str(default))
        if value not in ("true", "false"):
            raise self.fault(f"has {key} = {quoted(value)}, which is neither true nor false")
        return value == "true"

    def numbers(
        self, key: str, default: str | None = None, *, counts: range = range(1, 5), least: int = 1
    ) -> list[int]:
        items = re.split(r"\s*[,:]\s*|\s+", self.text(key, default))
        if len(items) not in counts or not all(re.fullmatch(r"[0-9]{1,10}", n) and int(n) >= least for n in items):
            raise self.fault(f"has {key} = {quoted(self.text(key, default))}, which is not a valid size")
        return [int(item) for item in items]

    def number(self, key: str, default: int | None = None) -> int:
        return self.numbers(key, None if default is None else str(default), counts=range(1, 2))[0]

    def pair(self, key: str, default: str | None = None) -> list[int]:
        return self.numbers(key, default, counts=range(2, 3))

    def axes(self, key: str, default: int | None = None) -> list[int]:
        axes = self.numbers(key, None if default is None else str(default))
        if max(axes) > 3:
            raise self.fault(f"has {key} = {max(axes)}, but the axes are 1, 2 and 3")
        return axes

    def shapes(self, key: str) -> list[Shape]:
        sizes = (replace(self, values={key: item}).numbers(key) for item in self.text(key).split(","))
        return [Shape(*[1, 1, *size][-3:]) for size in sizes]


@dataclass(frozen=True)
class Description:
    model: Section
    layers: dict[str, Section]  # In the order written, with backbones spliced in.
    files: list[Location]


def is_description(file: Location) -> bool:
    if not file.is_file() or file.size > MAX_BYTES or compression_of(file):
        return False
    if not any(line.lstrip().startswith("[") for line in TextFile(file).sample):
        return False
    text = _text(TextFile(file), errors="replace").lower()
    signs = (r"^\[ *model *\]", r"^(input_shape|backbone)[ \t]*=|^type[ \t]*=[ \t\"']*neuralnetwork")
    return all(re.search(sign, text, re.MULTILINE) for sign in signs)


def read_description(file: Location, encoding: str | None) -> Description:
    sections = _sections(file, encoding)
    description = Description(sections.get("model", Section(file, "model")), {}, [file])
    _add_layers(description, sections, {}, encoding)
    return description


def _add_layers(
    description: Description, sections: dict[str, Section], overrides: dict[str, str], encoding: str | None
) -> None:
    for name, section in sections.items():
        if name in _NOT_LAYERS:
            continue
        if backbone := section.values.get("backbone"):
            if not backbone.endswith(".ini"):
                raise section.fault(f"has the backbone {quoted(backbone)}, whose output shape the ini does not give")
            file = section.file.parent / backbone
            if file in description.files or len(description.files) == MAX_FILES:
                raise section.fault(f"includes {file.name} a second time, or is one of over {MAX_FILES} backbones")
            description.files.append(file)
            inherited = {"trainable": section.text("trainable", "true"), **overrides}
            _add_layers(description, _sections(file, encoding), inherited, encoding)
        elif name in description.layers:
            raise section.fault("has the name of another layer")
        else:
            description.layers[name] = replace(section, values=section.values | overrides)


def _sections(file: Location, encoding: str | None) -> dict[str, Section]:
    parser = configparser.RawConfigParser(delimiters="=", strict=False, default_section="")
    try:
        parser.read_string(_text(TextFile(file, encoding)), file.name)
    except configparser.Error as error:
        raise CheckpointError(f"{file} is not a valid ini: {' '.join(str(error).split())[:300]}") from error
    sections: dict[str, Section] = {}
    for written in parser.sections():
        name = written.partition("]")[0].strip().lower()
        values = sections.setdefault(name, Section(file, name)).values
        for key, value in parser.items(written):
            values[key] = "".join(_VALUE.findall(value)[0]).strip()
    return sections


def _text(text: TextFile, errors: str | None = None) -> str:
    """To iniparser an indent means nothing, and a backslash continues a line."""
    file = text.file
    if file.size > MAX_BYTES or compression_of(file):
        raise CheckpointError(f"{file} is not an NNTrainer ini, which is plain text of at most {MAX_BYTES} bytes")
    with text.open(errors) as lines:
        return "\n".join(line.strip() for line in lines).replace("\\\n", "")
