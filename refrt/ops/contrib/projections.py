"""Several products with block-quantized weights in one node, as onnxruntime's optimizer fuses them for a GPU."""

from collections.abc import Callable
from dataclasses import dataclass

from refrt.ops import activations
from refrt.ops.checks import require
from refrt.ops.contrib.blockwise import matmul_nbits
from refrt.ops.contrib.common import contrib_op, given, require_floats, supported
from refrt.ops.normalization import rms_normalization
from refrt.ops.operands import require_broadcast, require_shape
from refrt.ops.shape import ceil_div
from refrt.values.arrays import Array

_GATES: dict[str, Callable[[Array], Array]] = {"silu": activations.swish, "gelu": activations.gelu}


@dataclass(kw_only=True)
class _Projections:
    K: int
    block_size: int
    accuracy_level: int = 0
    bits: int = 4

    def _projected(
        self, a: Array, name: str, b: Array | None, scales: Array | None, bias: Array | None, width: int
    ) -> Array:
        return matmul_nbits(
            *(a, given(f"{name}_B", b), given(f"{name}_scales", scales), None, None, bias),
            K=self.K,
            N=width,
            accuracy_level=self.accuracy_level,
            bits=self.bits,
            block_size=self.block_size,
        )


def _normalized(a: Array, skip: Array | None, scale: Array | None, epsilon: float) -> tuple[Array, Array]:
    """What is projected, and the sum that goes on as the residual."""
    require_floats(A=a, skip=skip, norm_scale=scale)
    require_broadcast("skip", skip, a.shape)
    total = a if skip is None else a + skip
    if skip is None and scale is None:
        return a, total
    return rms_normalization(total, given("norm_scale", scale), epsilon=epsilon), total


@contrib_op("MatMulNBitsMlp", types=["a", "a"], device=False)
@dataclass(kw_only=True)
class MatMulNBitsMlp(_Projections):
    N: int
    activation: str
    epsilon: float = 1e-5

    def __post_init__(self) -> None:
        supported("activation", self.activation, _GATES)

    def __call__(
        self,
        a: Array,
        skip: Array | None = None,
        norm_scale: Array | None = None,
        gate_b: Array | None = None,
        gate_scales: Array | None = None,
        gate_bias: Array | None = None,
        up_b: Array | None = None,
        up_scales: Array | None = None,
        up_bias: Array | None = None,
    ) -> tuple[Array, Array]:
        x, total = _normalized(a, skip, norm_scale, self.epsilon)
        gate = _GATES[self.activation](self._projected(x, "gate", gate_b, gate_scales, gate_bias, self.N))
        return gate * self._projected(x, "up", up_b, up_scales, up_bias, self.N), total


@contrib_op("MatMulNBitsQkv", types=["a"] * 4, device=False)
@dataclass(kw_only=True)
class MatMulNBitsQkv(_Projections):
    Nkv: int
    Nq: int
    epsilon: float = 1e-6

    def __call__(
        self,
        a: Array,
        skip: Array | None = None,
        norm_scale: Array | None = None,
        q_b: Array | None = None,
        q_scales: Array | None = None,
        q_bias: Array | None = None,
        k_b: Array | None = None,
        k_scales: Array | None = None,
        k_bias: Array | None = None,
        v_b: Array | None = None,
        v_scales: Array | None = None,
        v_bias: Array | None = None,
    ) -> tuple[Array, Array, Array, Array]:
        x, total = _normalized(a, skip, given("norm_scale", norm_scale), self.epsilon)
        return (
            self._projected(x, "q", q_b, q_scales, q_bias, self.Nq),
            self._projected(x, "k", k_b, k_scales, k_bias, self.Nkv),
            self._projected(x, "v", v_b, v_scales, v_bias, self.Nkv),
            total,
        )


@contrib_op("MatMulNBitsQLoRA", types=["x"], device=False)
@dataclass(kw_only=True)
class MatMulNBitsQLoRA(_Projections):
    """A product, plus that with an adapter of low rank. An empty adapter adds nothing."""

    N: int
    block_size: int = 32
    lora_bits: int = 8
    lora_block_size: int = 32

    def __call__(
        self, x: Array, w: Array, scales: Array, down: Array, down_scales: Array, up: Array, up_scales: Array
    ) -> Array:
        y = self._projected(x, "W", w, scales, None, self.N)
        if not up.size:
            return y
        require(self.lora_block_size > 0, "lora_block_size must be positive.")
        require_shape("lora_A_scales", down_scales, "rank", ceil_div(self.K, self.lora_block_size))
        rank, bits, size = len(down_scales), self.lora_bits, self.lora_block_size
        narrow = matmul_nbits(x, down, down_scales, K=self.K, N=rank, bits=bits, block_size=size)
        return y + matmul_nbits(narrow, up, up_scales, K=rank, N=self.N, bits=bits, block_size=size)
