"""Loads MiniLM's weights into WebNN's BERT stack, and compares it with the model's own encoder on onnxruntime.

    python tools/check_webnn_bert.py

Exit 0: they agree. 1: they do not. 2: the model could not be fetched.
It needs onnxruntime and huggingface_hub, and downloads 90 MB once.
"""

import os
import sys

import models
import numpy as np
import onnx
from onnx import helper, numpy_helper

from refrt import webnn
from refrt.webnn import layers
from refrt_conformance.distance import relative_error

EMBEDDINGS = "/embeddings/LayerNorm/Add_1_output_0"
HEADS = 12
LIMIT = 1e-5


def checkpoint(model: onnx.ModelProto) -> dict[str, np.ndarray]:
    """The weights under PyTorch's names and in its layout. The export kept those of the matrices only in node names."""
    tensors = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    for node in model.graph.node:
        if node.op_type == "MatMul" and node.input[1] in tensors:
            tensors[node.name.removesuffix("MatMul")[1:].replace("/", ".") + "weight"] = tensors[node.input[1]].T
    return tensors


def encode(weights: list[layers.EncoderLayer], x: np.ndarray, valid: np.ndarray, run_time_mask: bool) -> np.ndarray:
    with webnn.ML().create_context() as context:
        builder = webnn.MLGraphBuilder(context)
        mask = layers.padding_mask(builder, builder.input("valid", valid.shape, "int64") if run_time_mask else valid)
        y = layers.bert_encoder_stack(builder, builder.input("x", x.shape), weights, mask)
        return context.compute(builder.build(y), {"x": x, "valid": valid} if run_time_mask else {"x": x})["output"]


def main() -> int:
    try:
        model = onnx.load(models.minilm())
    except Exception as error:
        print(f"MiniLM could not be fetched: {error}", file=sys.stderr)
        return 2
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    weights = layers.bert_layers(checkpoint(model), HEADS)
    model.graph.output.append(helper.make_empty_tensor_value_info(EMBEDDINGS))
    oracle = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    errors = []
    for batch, length, run_time_mask in ((1, 128, False), (3, 17, False), (4, 40, True)):
        feeds = models.minilm_feeds(batch, length)
        expected, x = oracle.run(None, feeds)
        actual = encode(weights, x, feeds["attention_mask"], run_time_mask)
        errors.append(relative_error(actual, expected))
        mask = "run-time" if run_time_mask else "constant"
        print(f"{len(weights)} layers, {batch} x {length} tokens, {mask} mask: relative L2 error {errors[-1]:.1e}")
    return 0 if all(error <= LIMIT for error in errors) else 1


if __name__ == "__main__":
    sys.exit(main())
