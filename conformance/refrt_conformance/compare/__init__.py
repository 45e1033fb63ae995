"""Finds where a model departs from its source: another form of it, values that were saved, or a PyTorch module.

`models` compares two forms. `interface` pairs their inputs and outputs, `outcomes` rules on the outputs, and `losses`
measures each node against the twin that `matching` gives it. `saved` compares a model with saved values, which
`pairing` places. `modules` compares it with a PyTorch module, whose run `recording` notes and `blame` follows back.
Both let `departures` decide.
"""

from refrt_conformance.compare.modules import ModuleComparison, compare_module

__all__ = ["ModuleComparison", "compare_module"]
