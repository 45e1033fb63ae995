"""Single ONNX operators, run at once on tensors.

```python
from refrt import eager

with eager.opset(11):
    y = eager.ops.softmax(eager.tensor(x), axis=1).numpy()
```
"""

from refrt._cache import CacheStats
from refrt.eager import ops
from refrt.eager._cache import KernelCache, KernelCacheKey
from refrt.eager._context import EagerContext, dispatch, global_context, infer, resolve_opset
from refrt.eager._creation import from_dlpack, tensor
from refrt.eager._devices import CpuFallbackWarning, TransferStats
from refrt.eager._domains import LATEST_ONNX_OPSET, DomainInfo, DomainRegistry
from refrt.eager._scopes import device, opset
from refrt.eager._specs import TensorSpec
from refrt.values.tensor import Tensor

__all__ = [
    "LATEST_ONNX_OPSET",
    "CacheStats",
    "CpuFallbackWarning",
    "DomainInfo",
    "DomainRegistry",
    "EagerContext",
    "KernelCache",
    "KernelCacheKey",
    "Tensor",
    "TensorSpec",
    "TransferStats",
    "device",
    "dispatch",
    "from_dlpack",
    "global_context",
    "infer",
    "ops",
    "opset",
    "resolve_opset",
    "tensor",
]
