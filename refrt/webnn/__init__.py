"""The W3C WebNN API on refrt's own providers, under the spec's names in snake_case.

```python
context = webnn.ML().create_context()
builder = webnn.MLGraphBuilder(context)
y = builder.relu(builder.input("x", [2, 3], "float32"))
context.compute(builder.build({"y": y}), {"x": x})
```
"""

from refrt.webnn import layers
from refrt.webnn.builder import MLGraphBuilder
from refrt.webnn.cache import CachedRun, ProgramCache, ProgramKey
from refrt.webnn.capabilities import Capabilities
from refrt.webnn.context import MLContext, MLGraph, PreparedExecution
from refrt.webnn.descriptors import MLOperandDescriptor
from refrt.webnn.ml import ML, backend_operators, probe_capabilities
from refrt.webnn.program import Program
from refrt.webnn.recording import MLOperand
from refrt.webnn.tensor import MLTensor
from refrt.webnn.tflite import TFLiteOperands

__all__ = [
    "ML",
    "CachedRun",
    "Capabilities",
    "MLContext",
    "MLGraph",
    "MLGraphBuilder",
    "MLOperand",
    "MLOperandDescriptor",
    "MLTensor",
    "PreparedExecution",
    "Program",
    "ProgramCache",
    "ProgramKey",
    "TFLiteOperands",
    "backend_operators",
    "layers",
    "probe_capabilities",
]
