"""Storage that a context keeps between dispatches."""

from refrt.errors import InvalidInputError
from refrt.values.arrays import Array
from refrt.webnn.descriptors import Described, MLOperandDescriptor
from refrt.webnn.resources import Resource, require_open, while_open


class MLTensor(Described, Resource):
    """A buffer that graphs read or write. A context's `create_tensor` or `create_constant_tensor` makes one."""

    _kind = "tensor"

    def __init__(
        self,
        context: Resource,
        data: Array,
        *,
        readable: bool = False,
        writable: bool = False,
        constant: bool = False,
    ) -> None:
        self.descriptor = MLOperandDescriptor(data.shape, data.dtype)
        self.readable, self.writable, self.constant = bool(readable), bool(writable), constant
        self._data: Array | None = data
        """Replaced whole, never written to, so that no thread sees half a write."""
        self._context = context
        super().__init__(context)

    def _release(self) -> None:
        self._data = None


def content_of(tensor: MLTensor) -> Array:
    data = tensor._data
    require_open(tensor)
    assert data is not None
    return data


def replace_content(tensor: MLTensor, data: Array) -> None:
    with while_open(tensor):
        tensor._data = data


def own_tensor(context: Resource, what: str, tensor: object) -> MLTensor:
    if not isinstance(tensor, MLTensor):
        raise InvalidInputError(f"{what} is {type(tensor).__name__}, but must be an MLTensor.\nUse create_tensor().")
    if tensor._context is not context:
        raise InvalidInputError(f"{what} belongs to another context.\nCreate it with this one.")
    require_open(tensor)
    return tensor
