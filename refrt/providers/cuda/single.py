"""Single operators on a GPU, outside any session. They are queued on CuPy's current stream."""

import functools
from collections.abc import Callable, Sequence

from refrt.ops.kernel import Kernel
from refrt.providers.cuda import device, operations, support
from refrt.values.arrays import Value


class SingleOperators:
    held_types = support.HELD_TYPES
    refusal = staticmethod(support.refusal)

    def __init__(self, index: int) -> None:
        self.memory = device.memory_on(index)
        self._index = index

    def bind(self, kernel: Kernel) -> Callable[..., Sequence[Value]]:
        """The kernel for device inputs. Shapes and sizes come back on the host, where their readers want them."""
        operation = operations.bind(kernel)

        def run(*inputs: Value) -> Sequence[Value]:
            with device.on_device(self._index):
                try:
                    return operation(*inputs)
                except Exception as error:
                    raise operations.blamed(error)  # noqa: B904 (it sets the cause)

        return run


single_operators = functools.cache(SingleOperators)
