"""Single operators on a GPU, outside any session. They are queued on CuPy's current stream."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from refrt.ops.kernel import Kernel
from refrt.providers.cuda import device, operations, support
from refrt.providers.cuda.scope import Scope
from refrt.values.arrays import Value


class SingleOperators:
    held_types = support.HELD_TYPES
    refusal = staticmethod(support.refusal)

    def __init__(self, index: int) -> None:
        self.memory = device.memory_on(index)
        self._index, self._scope = index, Scope(tf32=False)

    def bind(self, kernel: Kernel) -> Callable[..., Sequence[Value]]:
        """The kernel for device inputs. Shapes and sizes come back on the host, where their readers want them."""
        operation = operations.bind(kernel)

        def run(*inputs: Value) -> Sequence[Value]:
            with device.on_device(self._index):
                try:
                    return operation(self._scope, *inputs)
                except Exception as error:
                    raise operations.blamed(error)  # noqa: B904 (it sets the cause)

        return run


single_operators = functools.cache(SingleOperators)


def gives_known_answer(index: int) -> bool:
    """Tries the copies, cuBLAS, and the compilation of one of CuPy's kernels and one of refrt's."""
    gpu, x = single_operators(index), np.arange(12, dtype=np.float32).reshape(1, 3, 4)
    weights = np.array([[[1, -1], [2, 0], [0, 3]]], np.float32)
    conv, relu = Kernel("", "Conv", 22, {}), Kernel("", "Relu", 22, {})
    (y,) = gpu.bind(relu)(*gpu.bind(conv)(gpu.memory.upload(x - 7), gpu.memory.upload(weights)))
    return bool(np.array_equal(gpu.memory.download(y), [[[0, 4, 9]]]))
