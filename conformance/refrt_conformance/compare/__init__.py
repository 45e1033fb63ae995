"""Finds what a model lost when it was converted.

`runs` runs both forms, `matching` pairs their values, and `losses` measures each node by its pair.
"""
