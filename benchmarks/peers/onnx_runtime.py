"""ONNX Runtime on one thread, holding the tables in a graph: for each, a LabelEncoder from key to row, and a Gather."""

import os
from collections.abc import Callable, Collection, Mapping

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from benchmarks.workload import Array, Workload

NAME = "ONNX Runtime"


def lookup_many(tables: Collection[Workload]) -> Callable[[Mapping[str, Array]], list[Array]]:
    """From each table's keys to their vectors, in the order of `tables`."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    nodes, inputs, outputs, matrices = [], [], [], []
    for table in tables:
        rows, matrix, vectors = (f"{table.name}.{part}" for part in ("rows", "matrix", "vectors"))
        labels = {"keys_int64s": table.whole(table.keys).tolist(), "values_int64s": np.arange(table.rows).tolist()}
        nodes.append(helper.make_node("LabelEncoder", [table.name], [rows], domain="ai.onnx.ml", **labels))
        nodes.append(helper.make_node("Gather", [matrix, rows], [vectors]))
        inputs.append(helper.make_tensor_value_info(table.name, TensorProto.INT64, [None]))
        outputs.append(helper.make_tensor_value_info(vectors, TensorProto.FLOAT, [None, table.dim]))
        matrices.append(numpy_helper.from_array(table.whole(table.vectors), matrix))
    graph = helper.make_graph(nodes, "tables", inputs, outputs, matrices)
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("ai.onnx.ml", 2)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=8)

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    names = [output.name for output in outputs]
    return lambda keys: session.run(names, keys)
