"""Chooses the kernels and the library calls for each kind of anchor."""
