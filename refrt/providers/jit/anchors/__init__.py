"""How the JIT computes each kind of anchor: which kernels it launches, and how their weights are packed."""
