"""From a bundle's variables to a Checkpoint."""

from kvexport.checkpoints.checkpoint import Checkpoint, Increment, SavedEntry
from kvexport.checkpoints.entries import Unreadable
from kvexport.checkpoints.files import Location
from kvexport.checkpoints.options import ReadOptions
from kvexport.checkpoints.tensorflow import deeprec, dense, lookup, names, tfra
from kvexport.checkpoints.tensorflow.bundle import Bundle
from kvexport.checkpoints.tensorflow.contents import Contents
from kvexport.checkpoints.tensorflow.deeprec_deltas import DELTA, DELTA_DIRECTORY, lost_changes, patch_variables
from kvexport.checkpoints.tensorflow.embeddings import rebuild_embeddings
from kvexport.checkpoints.tensorflow.graph import graph_file
from kvexport.checkpoints.tensorflow.locate import step_of
from kvexport.checkpoints.weights.scales import apply_scales
from kvexport.checkpoints.weights.siblings import Siblings
from kvexport.errors import CheckpointError
from kvexport.findings import Finding, note


def assemble(prefix: Location, delta: Location | None, options: ReadOptions, findings: list[Finding]) -> Checkpoint:
    """The checkpoint at `prefix`, with DeepRec's incremental checkpoint `delta` laid over it."""
    full, changes = _open(prefix, findings), _open(delta, findings) if delta else None
    if any(DELTA in name for name in full.variables):
        raise CheckpointError(
            f"{prefix} is an incremental checkpoint, which holds only changes. Put it in {DELTA_DIRECTORY}/ beside "
            "its full checkpoint, and pass their directory"
        )
    changed = changes.variables if changes else {}
    contents = Contents(prefix, options, full.variables | changed, list(full.files), findings)
    step = step_of(delta or prefix)
    own_names = names.own_names(contents.variables.pop(names.OBJECT_GRAPH, None))
    tf2_state = names.tf2_optimizer_state(contents.variables)

    deeprec_tables, upserts = deeprec.tables(contents, step)
    patched = patch_variables(contents, delta) if delta else set()
    tfra_tables = tfra.tables(contents, tf2_state)
    lookup_tables = lookup.tables(contents, tf2_state)
    tensors = dense.tensors(contents, tf2_state, own_names)
    damaged = full.damaged | (changes.damaged if changes else {})
    for tensor in (tensor for tensor in tensors if tensor.name in damaged):
        contents.unreadable.append(Unreadable.from_error(tensor.name, damaged[tensor.name], tensor.optimizer))
    tensors = [tensor for tensor in tensors if tensor.name not in damaged]
    entries: list[SavedEntry] = [*deeprec_tables, *tfra_tables, *lookup_tables, *tensors]
    if not (entries or contents.unreadable):
        raise CheckpointError(f"{full.index}: nothing to export, as the checkpoint has no variables")

    kind = "DeepRec" if deeprec_tables or delta else "TensorFlow with TFRA" if tfra_tables else "TensorFlow"
    checkpoint = contents.checkpoint(f"{kind} checkpoint", entries, step)
    if changes:
        checkpoint.findings += lost_changes(prefix, changes)
        checkpoint.files = [*contents.files, *changes.files]
        # A table that the delta holds whole may have lost rows, which an Increment cannot say.
        replaces_table = any(name.endswith(("-keys", "/ids")) and name not in contents.variables for name in changed)
        if upserts is not None and not replaces_table and all(item.optimizer for item in contents.unreadable):
            rewritten = [tensor for tensor in tensors if tensor.name in changed or tensor.name in patched]
            checkpoint.increment = Increment(contents.files, [*upserts, *rewritten])
    with Siblings(checkpoint, options.as_saved) as siblings:
        rebuild_embeddings(siblings, own_names, graph_file(prefix))
        apply_scales(siblings)
    return checkpoint


def _open(prefix: Location, findings: list[Finding]) -> Bundle:
    bundle = Bundle(prefix)
    findings += (note(f"{name!r} is left out: it is {kind}, not an array") for name, kind in bundle.unreadable.items())
    return bundle
