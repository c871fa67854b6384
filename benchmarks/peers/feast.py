"""Feast, in an environment of its own, with a Parquet offline store and a Redis online store."""

import json
import os
import sys
from contextlib import AbstractContextManager
from datetime import datetime, timezone
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from benchmarks.harness import ROOT, execute
from benchmarks.servers import Wire, listening
from benchmarks.workload import TABLE, Workload

VERSION = "0.68.0"
NAME = f"Feast {VERSION}"
_BIN = ROOT / ".tools" / "feast" / "bin"

_SETTINGS = """
project: bench
provider: local
registry: registry.db
entity_key_serialization_version: 3
offline_store: {{type: file}}
online_store: {{type: redis, connection_string: "{address}", skip_dedup: true}}
materialization: {{online_write_batch_size: 10000}}
"""

_MATERIALIZE = f"""
import time
from datetime import datetime, timezone
from feast import Entity, FeatureStore, FeatureView, Field, FileSource, ValueType
from feast.types import Array, Float32, Int64

store, key = FeatureStore("."), Entity(name="id", value_type=ValueType.INT64)
schema = [Field(name="id", dtype=Int64), Field(name="vector", dtype=Array(Float32))]
source = FileSource(path="rows.parquet", timestamp_field="at")
store.apply([key, FeatureView(name="{TABLE}", entities=[key], schema=schema, source=source)])
started = time.perf_counter()
store.materialize(datetime(2020, 1, 1, tzinfo=timezone.utc), datetime.now(timezone.utc))
print(time.perf_counter() - started)
"""

WIRE = Wire(
    "/get-online-features",
    "application/json",
    lambda keys: json.dumps({"features": [f"{TABLE}:vector"], "entities": {"id": keys.tolist()}}).encode(),
    lambda reply: np.array(json.loads(reply)["results"][1]["values"], np.float32),
)


def install() -> None:
    os.environ["FEAST_USAGE"] = "False"  # No telemetry.
    if not any(_BIN.parent.glob(f"lib/*/site-packages/feast-{VERSION}.dist-info")):
        execute(sys.executable, "-m", "venv", _BIN.parent)
        execute(_BIN / "python", "-m", "pip", "install", f"feast[redis]=={VERSION}")


def materialize(workload: Workload, repository: Path, url: str) -> float:
    """The seconds that `materialize` takes, without Feast's imports and `apply`."""
    vectors = pa.FixedSizeListArray.from_arrays(workload.whole(workload.vectors).ravel(), workload.dim)
    columns = {
        "id": workload.whole(workload.keys),
        "vector": vectors.cast(pa.list_(pa.float32())),
        "at": pa.repeat(datetime(2021, 1, 1, tzinfo=timezone.utc), workload.rows),
    }
    pyarrow.parquet.write_table(pa.table(columns), repository / "rows.parquet")
    (repository / "feature_store.yaml").write_text(_SETTINGS.format(address=url.removeprefix("redis://")))
    return float(execute(_BIN / "python", "-c", _MATERIALIZE, cwd=repository).split()[-1])


def serving(repository: Path) -> AbstractContextManager[int]:
    """One worker, which is never restarted and logs no requests."""
    flags = ("--host", "127.0.0.1", "--no-access-log", "--max-requests", 0, "--max-requests-jitter", 0, "--gc-freeze")
    return listening(_BIN / "feast", "--chdir", repository, "serve", *flags)
