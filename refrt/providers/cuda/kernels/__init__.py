"""Renders kernels to CUDA C++. Nothing here needs CuPy or a GPU.

A kernel is the text of one *task*, the work of one block. Blocks loop over the tasks, so any grid is right. Constant
sizes stand in the text. Symbolic ones, and addresses that may move, are read from a table of words on the device.
"""
