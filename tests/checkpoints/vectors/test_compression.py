import fsspec
import pyarrow as pa
import pytest

from tests.checkpoints.loading import assert_refused, opened
from tests.checkpoints.vectors.tables import rows_of

SUFFIXES = ["gz", "bz2", "xz", "zip", "zst", "lz4"]
ROWS = [(b"w%d" % n, [n + 0.5, 1.5]) for n in range(300)]
FORMS = {"csv": "{},{},{}\n", "txt": "{} {} {}\n", "jsonl": '{{"word": "{}", "vector": [{}, {}]}}\n'}


def compressed(directory, form, suffix):
    path = directory / f"words.{form}.{suffix}"
    stream = pa.output_stream(path) if suffix in ("zst", "lz4") else fsspec.open(path, "wb", compression="infer")
    with stream as file:
        file.write("".join(FORMS[form].format(word.decode(), *vector) for word, vector in ROWS).encode())
    return path


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("form", FORMS)
def test_compression_is_known_by_content(tmp_path, form, suffix):
    path = compressed(tmp_path, form, suffix)
    assert opened(path).entries[0].name == "words"
    assert rows_of(path.rename(tmp_path / "words")) == ROWS


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_truncated_file_is_refused(tmp_path, suffix):
    path = compressed(tmp_path, "csv", suffix)
    path.write_bytes(path.read_bytes()[:-3])
    assert_refused(path, "truncated or damaged")
