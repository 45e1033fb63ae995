"""The Fourier transform, and the parts of complex numbers."""

import numpy as np

from refrt.errors import InvalidModelError
from refrt.tflite.call import TfliteCall
from refrt.tflite.graph import Term
from refrt.tflite.operand import Operand, expect
from refrt.tflite.operators.registry import lowers


@lowers("RFFT2D")
def rfft_2d(call: TfliteCall, x: Operand, lengths: Operand) -> Operand:
    sizes = lengths.integers("lengths")
    expect(x.rank >= 2 and len(sizes) == 2 and min(sizes) >= 1, f"it has the lengths {sizes[:4]} for rank {x.rank}.")
    rows, columns = sizes

    def transform(values: Term, axis: int, length: int, onesided: int) -> Term:
        return values.op("DFT", np.array(length, np.int64), np.array(axis, np.int64), onesided=onesided)

    y = transform(x.term.unsqueeze(-1), x.rank - 1, columns, 1)
    if not rows == x.shape[-2] == 1:
        y = transform(y, x.rank - 2, rows, 0)
    return Operand(y.take(0, -1), imaginary=y.take(1, -1))


@lowers("REAL", "IMAG", "COMPLEX_ABS", takes_complex=True)
def part(call: TfliteCall, z: Operand) -> Term:
    if z.imaginary is None:
        raise InvalidModelError(f"its input is {z.dtype}, not complex.")
    if call.name != "COMPLEX_ABS":
        return z.term if call.name == "REAL" else z.imaginary
    a, b = z.term.cast(np.float64), z.imaginary.cast(np.float64)  # So that the squares cannot overflow.
    return (a * a + b * b).op("Sqrt").cast(z.dtype)
