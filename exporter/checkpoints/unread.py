"""Files that kvexport knows but does not read, each with the way to convert it."""

import re

from kvexport.checkpoints.columns.compression import compression_of, decompressed_head, why_unopenable
from kvexport.checkpoints.columns.sheet import is_key_name
from kvexport.checkpoints.columns.text import TextFile
from kvexport.checkpoints.files import Location
from kvexport.checkpoints.options import ReadOptions
from kvexport.checkpoints.spans import member_names

NO_VECTORS = (
    'is JSON, but not of vectors as kvexport reads them: {"id": 7, "vector": [...]} on each line or in an array, '
    '{"7": [...], ...}, or {"ids": [...], "vectors": [[...], ...]}. A list for each column of values is not read: '
    'from pandas, write it with to_json(orient="records", lines=True), with the ids in a column'
)
_LFS = b"version https://git-lfs"
_TO_WORD2VEC = "save_word2vec_format('vectors.bin', binary=True)"
_ORBAX_FILES = {"_CHECKPOINT_METADATA", "manifest.ocdbt", "_sharding", "_METADATA"}
_MAX_CHILDREN = 100

# By the first bytes of the content. The first that matches counts.
_SIGNATURES = {
    rb"\xba\x16\x4f\x2f": (
        "is a fastText model. Export the .vec file that fastText saves beside it, or convert it: "
        f"gensim.models.fasttext.load_facebook_vectors(PATH).{_TO_WORD2VEC}"
    ),
    rb"\x80[\x02-\x05].{0,16}gensim\.": (
        "was saved by gensim, as a pickle, which is never loaded. If you trust it, convert it: "
        f"model = gensim.utils.SaveLoad.load(PATH); getattr(model, 'wv', model).{_TO_WORD2VEC}"
    ),
    rb"\x80[\x02-\x05]|\([dl]p[01]\n|c(?:copy_reg|numpy[\w.]*)\n": (
        "is a pickle, which is never loaded. If you trust it, load it and save the vectors: for a dict, "
        "json.dump({str(key): list(map(float, vector)) for key, vector in data.items()}, open('vectors.json', 'w')); "
        "for a DataFrame, data.to_parquet('vectors.parquet'); for an array, numpy.save('vectors.npy', data)"
    ),
    rb"\x08[\x01-\x1f][\x12\x1a\x22\x28\x32\x3a]": (
        "is an ONNX model. Convert its weights: numpy.savez('weights.npz', "
        "**{tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in onnx.load(PATH).graph.initializer})"
    ),
    rb"FEA1": "is Feather version 1. Convert it: pandas.read_feather(PATH).to_parquet('vectors.parquet')",
    rb"ORC": "is ORC. Convert it: pandas.read_orc(PATH).to_parquet('vectors.parquet')",
    rb".{257}ustar": "is a tar archive; unpack it with tar -xf, and pass what it holds",
    rb"(?i)\s*<(?:!doctype html|html)": "is a web page, probably saved in place of a download; fetch the file again",
}
_BINARY_FORMAT = re.compile(rb"\x93NUMPY|PAR1|ARROW1|PK\x03\x04|\x89HDF|.{4}\0{4}\{|\x80\x02\x8a\nl\xfc", re.DOTALL)


def why_only_a_pointer(source: Location) -> str | None:
    """Such a file has a checkpoint's name, so a reader may take it for a damaged one. Follows the source's name."""
    for file in source.children()[:_MAX_CHILDREN] if source.is_dir() else [source]:
        if file.is_file() and file.size < 1024 and file.head(len(_LFS)) == _LFS:
            subject = "is" if file is source else f"holds {file.name}, which is"
            return f"{subject} a Git LFS pointer, not the file itself; in its repository, run: git lfs pull"
    return None


def why_unread(source: Location, options: ReadOptions) -> str | None:
    """For a source that no reader recognises. Follows its name."""
    if reason := why_only_a_pointer(source):
        return reason
    if not source.is_dir():
        return _why_file_unread(source) or _why_text_unread(TextFile(source, options.encoding))
    children = source.children()[:_MAX_CHILDREN]
    reasons = ((child, _why_folder_unread(child) if child.is_dir() else _why_file_unread(child)) for child in children)
    inside = (f"holds {child.name}, which {reason}" for child, reason in reasons if reason)
    return _why_folder_unread(source) or next(inside, None)


def _why_folder_unread(folder: Location) -> str | None:
    children = {child.name: child for child in folder.children()}
    if _ORBAX_FILES & children.keys():
        return (
            "is an Orbax checkpoint. Convert it: tree = orbax.checkpoint.PyTreeCheckpointer().restore(PATH); "
            "numpy.savez('weights.npz', **{jax.tree_util.keystr(path, simple=True, separator='/'): leaf "
            "for path, leaf in jax.tree_util.tree_leaves_with_path(tree)})"
        )
    if "metadata" in children and "stages" in children and children["stages"].is_dir():
        stages = ", ".join(f"stages/{stage.name}" for stage in children["stages"].children()[:8])
        return (
            f"is a Spark pipeline; pass the stage that holds the vectors, among {stages}. "
            "After a StringIndexer, that stage's ids are indexes into its labels"
        )
    return None


def _why_file_unread(file: Location) -> str | None:
    if "xl/workbook.xml" in member_names(file):
        return "is an Excel workbook. Convert it: pandas.read_excel(PATH).to_csv('vectors.csv', index=False)"
    if reason := why_unopenable(file):
        return reason
    head = decompressed_head(file, 512)
    if compression_of(file) and _BINARY_FORMAT.match(head):
        return f"is compressed with {compression_of(file)}, and only text and word vectors are read so; decompress it"
    return next((reason for start, reason in _SIGNATURES.items() if re.match(start, head, re.DOTALL)), None)


def _why_text_unread(text: TextFile) -> str | None:
    if text.looks_like_json:
        return "holds NaN or Infinity, which JSON lacks" if re.search(r"NaN|Infinity", text.head) else NO_VECTORS
    lines = [line for line in text.sample if line.strip()]
    names = re.split(r"[\t;|, ]", lines[0].replace('"', "")) if len(lines) == 1 else []
    if len(names) > 1 and (any(map(is_key_name, filter(None, names))) or names[-1][-1:].isdigit()):
        return "has a header, but no rows"
    return None
