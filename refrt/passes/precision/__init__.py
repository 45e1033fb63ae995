"""Rewrites a graph to compute in another float type: in double as an arbiter, or in half for decoding."""

from refrt.passes.precision.double import DoubleSemantics, compute_in_double
from refrt.passes.precision.half import compute_in_half

__all__ = ["DoubleSemantics", "compute_in_double", "compute_in_half"]
