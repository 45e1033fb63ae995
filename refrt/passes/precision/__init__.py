"""Rewrites a graph to compute in another float type: in double as an arbiter, or in half to decode or to convert."""

from refrt.passes.precision.double import DoubleSemantics, compute_in_double
from refrt.passes.precision.half import compute_in_half, half_places, halve_nodes, is_matrix

__all__ = ["DoubleSemantics", "compute_in_double", "compute_in_half", "half_places", "halve_nodes", "is_matrix"]
