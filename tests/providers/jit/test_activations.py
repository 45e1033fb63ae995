import numpy as np
import pytest

from refrt.ops.registry import LATEST_OPSETS
from tests.providers.jit.twins import TARGETS, check_node, random

X = np.append(random(18) * 2, np.array([np.nan, np.inf, -np.inf], np.float32))


@pytest.mark.parametrize(
    ("name", "inputs", "attributes"),
    [
        ("ThresholdedRelu", 1, {"alpha": 0.5}),
        ("Celu", 1, {"alpha": 2.0}),
        ("Shrink", 1, {"bias": 0.25}),
        ("IsInf", 1, {}),
        ("IsInf", 1, {"detect_positive": 0}),
        ("SwiGLU", 2, {"alpha": 1.5}),
        ("GeGLU", 2, {"approximate": "tanh"}),
        ("Mean", 3, {}),
    ],
)
def test_special_values(name, inputs, attributes):
    operands = [X, *(random(21, seed=seed) for seed in range(1, inputs))]
    check_node(name, *operands, opset=LATEST_OPSETS[""], targets=TARGETS[:1], **attributes)
