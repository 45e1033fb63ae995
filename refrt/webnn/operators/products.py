"""Matrix products."""

from refrt.webnn.call import BuilderCall, Operators
from refrt.webnn.descriptors import Shape
from refrt.webnn.recording import MLOperand


def _product_shape(call: BuilderCall, a: Shape, b: Shape) -> Shape:
    call.require(a[-1] == b[-2], f"a, as {list(a)}, has {a[-1]} columns, but b, as {list(b)}, has {b[-2]} rows.")
    return (*call.broadcast(a[:-2], b[:-2]), a[-2], b[-1])


class Products(Operators):
    def matmul(self, a: MLOperand, b: MLOperand, *, label: str = "") -> MLOperand:
        """The matrix product of the last two axes. The axes before them broadcast."""
        call = self._begin("matmul", label, a, b)
        return call.result(call.node("MatMul", a, b), _product_shape(call, a.shape, b.shape))

    def gemm(
        self,
        a: MLOperand,
        b: MLOperand,
        *,
        c: MLOperand | None = None,
        alpha: float = 1,
        beta: float = 1,
        a_transpose: bool = False,
        b_transpose: bool = False,
        label: str = "",
    ) -> MLOperand:
        """alpha * a @ b + beta * c."""
        call = self._begin("gemm", label, a, b, c=c)
        shape = _product_shape(call, a.shape[:: -1 if a_transpose else 1], b.shape[:: -1 if b_transpose else 1])
        if c is not None:
            call.require_broadcasts_to("c", shape)
        factors = {"alpha": call.coefficient("alpha", alpha), "beta": call.coefficient("beta", beta)}
        value = call.node("Gemm", a, b, c, transA=int(bool(a_transpose)), transB=int(bool(b_transpose)), **factors)
        return call.result(value, shape)
