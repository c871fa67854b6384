"""TensorFlow checkpoints and SavedModels, with the tables of tf.lookup, DeepRec and TFRA."""

from kvexport.checkpoints.checkpoint import Checkpoint
from kvexport.checkpoints.files import Location
from kvexport.checkpoints.options import ReadOptions
from kvexport.checkpoints.tensorflow.locate import named_prefix, newest_in, run_directory, why_unreadable
from kvexport.errors import CheckpointError
from kvexport.findings import Finding


def recognise(source: Location) -> bool:
    return bool(run_directory(source) or named_prefix(source) or why_unreadable(source))


def read(source: Location, options: ReadOptions) -> Checkpoint:
    # Imported late, so that sources in other formats do not pay for protobuf.
    from kvexport.checkpoints.tensorflow.assemble import assemble
    from kvexport.checkpoints.tensorflow.deeprec_deltas import DELTA_DIRECTORY, base_of, newest_delta
    from kvexport.checkpoints.tensorflow.graph_lookups import add_lookups

    findings: list[Finding] = []
    directory = run_directory(source)
    prefix = newest_in(directory, findings) if directory else named_prefix(source)
    if prefix is None:
        raise CheckpointError(why_unreadable(source) or f"{source} is no TensorFlow checkpoint: it has no .index file")
    if prefix.parent.name == DELTA_DIRECTORY:
        return assemble(base_of(prefix), prefix, options, findings)
    checkpoint = assemble(prefix, newest_delta(prefix) if directory else None, options, findings)
    if prefix.name == "variables":
        add_lookups(checkpoint, prefix)
    return checkpoint
