"""Finds TorchRec's tables among a checkpoint's tensors, and gives them their short names, values and ids."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kvexport.checkpoints.checkpoint import SavedKeyMap, Tensor
from kvexport.checkpoints.entries import not_followed
from kvexport.checkpoints.options import ReadOptions
from kvexport.checkpoints.torchrec.ids import ids_of
from kvexport.checkpoints.torchrec.quantised import Claim, from_split_rows, from_whole_rows, looks_quantised
from kvexport.checkpoints.weights.siblings import Siblings
from kvexport.errors import OptionError
from kvexport.findings import note, refusal
from kvexport.rules import matches, parse_rules, rule_for

WEIGHT = re.compile(r"(.*\.|)(embedding_bags|embeddings)\.([^.]+)\.weight")
# Each gives the path of the module that holds both the mapping and the table, and the table's name.
MAPPINGS = (
    re.compile(r"(.*?)(?:_managed_collision_collection\.)?_managed_collision_modules\.([^.]+)\..+"),
    re.compile(r"(.*?)(?:_itep_module\.)?([^.]+)_itp_address_lookup"),
    re.compile(r"(.*\.|)(?:embedding_bags|embeddings)\.([^.]+)\.weight_id"),
)
WRAPPERS = re.compile(r"(_\w+\.)*")
LONE_MAPPINGS = {
    "_mch_sorted_raw_ids": "MCH",
    "_hash_zch_identities": "MPZCH",
    "_itp_address_lookup": "ITEP",
    "index_remappings_array": "pruning",
    "index_remapping_hash_table": "pruning",
}


class Place(NamedTuple):
    path: str  # Of the collection, with its last dot.
    kind: str
    table: str


def find_tables(siblings: Siblings, options: ReadOptions) -> None:
    tables = _Tables(siblings, options)
    tables.name()
    tables.dequantise()
    siblings.checkpoint.key_maps = [*siblings.checkpoint.key_maps, *tables.key_maps()]


class _Tables:
    def __init__(self, siblings: Siblings, options: ReadOptions) -> None:
        self.siblings, self.tensors, self.options = siblings, siblings.tensors, options
        self.checkpoint = checkpoint = siblings.checkpoint
        self.mapped = {key_map.matrix for key_map in checkpoint.key_maps}  # A restored map outdates the buffers.
        self.full_names = {entry.name for entry in checkpoint.entries}
        self.places = {
            name: Place(*match.groups())
            for name, tensor in self.tensors.items()
            if len(tensor.shape) == 2 and (match := WEIGHT.fullmatch(name))
        }
        self.namesakes: dict[str, list[str]] = defaultdict(list)
        for name, place in self.places.items():
            self.namesakes[place.table].append(name)
        self.buffers = self._find_buffers()

    def name(self) -> None:
        for table, names in self.namesakes.items():
            bags = [name for name in names if self.places[name].kind == "embedding_bags"]
            claimants = bags or names
            # A shared short name comes back into use if the other table is left out, and would then take row numbers.
            contested = (len(claimants) > 1 or table in self.full_names) and not self.buffers.keys().isdisjoint(
                claimants
            )
            for name in names:
                # Other libraries have modules called `embeddings` too, so that name alone does not make a table.
                if name in bags or name in self.buffers:
                    self.siblings.change(name, embedding=True)
                if name in claimants and not contested:
                    self.siblings.change(name, short_name=table)

    def dequantise(self) -> None:
        rules = parse_rules(self.options.quantised, "--quantised")
        claims = {rule: Claim.parse(rule.value) for rule in rules}
        matrices = [t for t in self.tensors.values() if t.dtype == np.uint8 and len(t.shape) == 2 and t.shape[1]]
        for rule in rules:
            if not any(matches(rule.glob or "*", *self._names(matrix)) for matrix in matrices):
                text = f"--quantised {rule.glob or rule.value!r} matches no uint8 matrix in {self.checkpoint.files[0]}"
                self.checkpoint.findings.append(refusal(f"{text}; correct or drop it") if rule.glob else note(text))
        for matrix in matrices:
            name, fitting = matrix.name, rule_for(rules, *self._names(matrix))
            claim = claims[fitting] if fitting else None
            if name.endswith(("_qscale", "_qbias")) or (claim and not claim.dim):
                continue
            scales, biases = (self.tensors.get(f"{name}_{part}") for part in ("qscale", "qbias"))
            with self.siblings.refusing(name):
                if scales and biases:
                    self.siblings.rebuild(from_split_rows(matrix, scales, biases, claim), scales, biases)
                elif claim or matrix.code_bits or name in self.places or looks_quantised(matrix):
                    self.siblings.rebuild(from_whole_rows(matrix, claim))

    def key_maps(self) -> Iterator[SavedKeyMap]:
        for name, buffers in self.buffers.items():
            weight = self.tensors[name]
            if weight.refusal or name in self.mapped:
                continue
            with self.siblings.refusing(name):
                origin, vocabulary, fallback, doubt = ids_of(weight, buffers, self._input_hash_size(weight))
                if vocabulary is None:
                    not_followed(self.checkpoint, origin, doubt, weight)
                    continue
                map_name = weight.short_name or name.removesuffix(".weight")
                if not weight.short_name:
                    text = f"{self.places[name].table!r} names several things, so ask for ids in {map_name!r}"
                    self.checkpoint.findings.append(note(text, name))
                if doubt:
                    text = f"{map_name!r} ({origin}) has no vector for unknown ids: {doubt}"
                    self.checkpoint.findings.append(note(text, name))
                yield SavedKeyMap(map_name, name, vocabulary, fallback, "int64", origin)

    def _find_buffers(self) -> dict[str, dict[str, Tensor]]:
        """Those that map each table's ids, by the name of its weight."""
        buffers: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for name, tensor in self.tensors.items():
            match = next(filter(None, (pattern.fullmatch(name) for pattern in MAPPINGS)), None)
            if match and (weight := self._weight_of(match[1], match[2])):
                buffers[weight][name.rpartition(".")[2]] = tensor
            elif tensor.nbytes and (end := next(filter(name.endswith, LONE_MAPPINGS), None)):
                not_followed(self.checkpoint, f"{name!r} (TorchRec {LONE_MAPPINGS[end]})", "its table is not clear")
        return dict(buffers)

    def _weight_of(self, path: str, table: str) -> str | None:
        """The table of that name in the module at `path`, or else the only one that no module wraps."""
        paths = {name: self.places[name].path for name in self.namesakes.get(table, [])}
        found = [name for name, at in paths.items() if at.startswith(path) and WRAPPERS.fullmatch(at, len(path))]
        found = found or [name for name, at in paths.items() if "_embedding_module." not in at]
        return found[0] if len(found) == 1 else None

    def _input_hash_size(self, weight: Tensor) -> int | None:
        rule = rule_for(parse_rules(self.options.input_hash_size, "--input-hash-size"), *self._names(weight))
        if rule and not (re.fullmatch(r"[0-9]{1,19}", rule.value) and int(rule.value) < 2**63):
            raise OptionError(f"--input-hash-size takes [GLOB=]N, from 0 to 2^63-1, not {rule.value!r}")
        return int(rule.value) if rule else None

    def _names(self, tensor: Tensor) -> tuple[str, str | None]:
        place = self.places.get(tensor.name)
        return tensor.name, place.table if place else tensor.short_name
