"""Scores ONNX runtimes, finds who is wrong and why, and gates CI on it.

Its interface is the commands `refrt conformance`, `diff`, `compare` and `fuzz`, its pytest plugin, and
`compare.compare_module`. pytest imports this package in every run, so it imports nothing.
"""

__all__: list[str] = []
