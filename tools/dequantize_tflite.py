"""Writes the float32 twin of a quantized TFLite model, so that one network can be timed in both forms.

python tools/dequantize_tflite.py mobilenet_v2_int8.tflite mobilenet_v2_float.tflite
"""

import argparse
from pathlib import Path

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from refrt._files import write_atomically
from refrt.tflite.quantized import dequantize_array
from refrt.tflite.reader import read_model

CONVERSIONS = ("QUANTIZE", "DEQUANTIZE")


def dequantized(data):
    model = schema.ModelT.InitFromPackedBuf(data, 0)
    for subgraph, parsed in zip(model.subgraphs, read_model(data).subgraphs, strict=True):
        for tensor, source in zip(subgraph.tensors, parsed.tensors, strict=True):
            if source.quantization is None:
                continue
            tensor.type, tensor.quantization = schema.TensorType.FLOAT32, None
            if (content := source.content()) is not None:
                floats = dequantize_array(content, source.quantization)
                model.buffers[tensor.buffer].data = floats.ravel().view(np.uint8)
        drop_conversions(subgraph, [operator.name for operator in parsed.operators])
    model.signatureDefs = model.metadata = None  # They describe the quantized tensors.
    builder = flatbuffers.Builder(4 * len(data))
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def drop_conversions(subgraph, names):
    sources, kept = {}, []
    for operator, name in zip(subgraph.operators, names, strict=True):
        operator.inputs = [sources.get(index, index) for index in operator.inputs]
        if name in CONVERSIONS:
            sources[operator.outputs[0]] = operator.inputs[0]
        else:
            kept.append(operator)
    subgraph.operators, subgraph.outputs = kept, [sources.get(index, index) for index in subgraph.outputs]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("target", type=Path)
    arguments = parser.parse_args()
    if arguments.target.exists() and arguments.target.samefile(arguments.source):
        parser.error("the twin would replace the source")
    write_atomically(arguments.target, dequantized(arguments.source.read_bytes()))
