"""Activation functions."""

import numpy as np

from refrt.webnn.call import Operators
from refrt.webnn.recording import MLOperand


class Activations(Operators):
    def relu(self, input: MLOperand, *, label: str = "") -> MLOperand:
        """max(x, 0)."""
        call = self._begin("relu", label, input)
        if input.data_type == "int64":  # Other runtimes lack this Relu.
            return call.result(call.node("Max", input, np.zeros((), np.int64)))
        return call.result(call.node("Relu", input))

    def sigmoid(self, input: MLOperand, *, label: str = "") -> MLOperand:
        """1 / (1 + exp(-x))."""
        return self._unary("sigmoid", "Sigmoid", input, label)

    def tanh(self, input: MLOperand, *, label: str = "") -> MLOperand:
        """The hyperbolic tangent of each element."""
        return self._unary("tanh", "Tanh", input, label)

    def gelu(self, input: MLOperand, *, label: str = "") -> MLOperand:
        """GELU in its exact form: x * (1 + erf(x / √2)) / 2."""
        return self._unary("gelu", "Gelu", input, label)

    def hard_swish(self, input: MLOperand, *, label: str = "") -> MLOperand:
        """x * clamp(x + 3, 0, 6) / 6."""
        return self._unary("hard_swish", "HardSwish", input, label)

    def softplus(self, input: MLOperand, *, label: str = "") -> MLOperand:
        """log(1 + exp(x))."""
        return self._unary("softplus", "Softplus", input, label)

    def softsign(self, input: MLOperand, *, label: str = "") -> MLOperand:
        """x / (1 + abs(x))."""
        return self._unary("softsign", "Softsign", input, label)

    def elu(self, input: MLOperand, *, alpha: float = 1, label: str = "") -> MLOperand:
        """x where it is positive, and elsewhere alpha * (exp(x) - 1)."""
        return self._unary("elu", "Elu", input, label, alpha=alpha)

    def leaky_relu(self, input: MLOperand, *, alpha: float = 0.01, label: str = "") -> MLOperand:
        """x where it is positive, and elsewhere alpha * x."""
        return self._unary("leaky_relu", "LeakyRelu", input, label, alpha=alpha)

    def hard_sigmoid(self, input: MLOperand, *, alpha: float = 0.2, beta: float = 0.5, label: str = "") -> MLOperand:
        """clamp(alpha * x + beta, 0, 1)."""
        return self._unary("hard_sigmoid", "HardSigmoid", input, label, alpha=alpha, beta=beta)

    def linear(self, input: MLOperand, *, alpha: float = 1, beta: float = 0, label: str = "") -> MLOperand:
        """alpha * input + beta."""
        call = self._begin("linear", label, input)
        factor = np.array(call.coefficient("alpha", alpha), "float32")
        offset = np.array(call.coefficient("beta", beta), "float32")
        line = call.node("Add", call.node("Mul", call.cast(input, "float32"), factor), offset)
        return call.result(line if input.data_type == "float32" else call.cast(line, input.data_type))

    def prelu(self, input: MLOperand, slope: MLOperand, *, label: str = "") -> MLOperand:
        """x where it is positive, and elsewhere slope * x, with broadcasting."""
        call = self._begin("prelu", label, input, slope)
        shape = call.broadcast(input.shape, slope.shape)
        working = "int32" if input.data_type == "int8" else input.data_type  # ONNX's PRelu takes no int8.
        x = call.cast(input, working)
        y = call.node("PRelu", x if shape == input.shape else call.node("Expand", x, shape), call.cast(slope, working))
        return call.result(y if working == input.data_type else call.cast(y, input.data_type), shape)

    def softmax(self, input: MLOperand, axis: int, *, label: str = "") -> MLOperand:
        """exp(x), divided by its sum along `axis`."""
        call = self._begin("softmax", label, input)
        return call.result(call.node("Softmax", input, axis=call.axis(axis, len(input.shape))))
