"""Writes small tables of vectors and reads them back as plain lists."""

from tests.checkpoints.loading import contents, opened, said


def saved(directory, content, name="table.txt"):
    path = directory / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def rows_of(source, **options):
    """(key, vector) for each row of the only table, in the order read."""
    [table] = opened(source, **options).entries
    rows = []
    for keys, vectors in (block for stream in table.streams for block in stream.read()):
        assert (vectors.dtype, vectors.shape[1]) == (table.dtype, table.dim)
        rows += zip(keys.tolist(), vectors.tolist(), strict=True)
    return rows


def matrix_of(source, **options):
    """The rows of the only entry, which must be a matrix that is served as a table."""
    [matrix] = opened(source, **options).entries
    assert matrix.embedding
    return contents(matrix).tolist()


def findings_of(source, **options):
    return said(opened(source, **options))
