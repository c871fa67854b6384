import json

import numpy as np
from safetensors.numpy import save_file

from tests.checkpoints.loading import contents, in_halves, opened


def floats(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def saved(path, tensors, **configs):
    """A safetensors file, with each of `configs` beside it as NAME.json."""
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({name: np.ascontiguousarray(values) for name, values in tensors.items()}, path)
    for name, config in configs.items():
        path.with_name(f"{name}.json").write_text(json.dumps(config))
    return path


def only_table(source):
    """Its name and rows, which are the same whether one worker reads them or two."""
    checkpoint = opened(source)
    [table] = checkpoint.entries
    assert [finding for finding in checkpoint.findings if finding.kind != "note"] == []
    assert table.embedding and contents(table).tobytes() == contents(table, in_halves).tobytes()
    return table.name, contents(table)


def refusals(source, **options):
    return {finding.entry: finding.text for finding in opened(source, **options).findings if finding.kind == "refusal"}
