"""The part of `bench` that runs in an engine's process.

That process may belong to another environment, with another Python, another NumPy, and another refrt or none.
So this package imports only the standard library and what the engine itself needs, and only Python's built-in types
travel to it and back. That also keeps refrt's memory out of a peer's.
"""
