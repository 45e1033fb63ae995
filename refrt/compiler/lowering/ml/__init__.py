"""The operators of ai.onnx.ml. Like their reference kernels, they keep scores in float64."""
