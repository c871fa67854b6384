"""The command line. Commands import what they need when they run, so that --help starts at once."""

import os

import click

from kvexport import __version__
from kvexport.cli import checkpoints, erase, follow, mirror, models, rows, serve
from kvexport.cli.common import Commands


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(__version__)
def main() -> None:
    """Export checkpoints to LMDB, RocksDB or Redis, and serve their embeddings over HTTP."""
    # Nothing here multiplies matrices, and starting a thread for each core is much of NumPy's import time.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


for _command in (
    *checkpoints.COMMANDS,
    *rows.COMMANDS,
    *models.COMMANDS,
    *erase.COMMANDS,
    follow.follow,
    mirror.mirror,
    serve.serve,
):
    main.add_command(_command)
