"""The compiler that the `jit` and `cuda` providers share. It describes work; only a back end emits code.

`claims` chooses nodes. On the first run, `tracer` follows them with symbolic sizes through `lowering`, which spells
each in the tensors of `ir`. `fusion` groups those into kernels, `scheduler` orders them, and `arena` places their
buffers. `backend` says what a device must supply, and `traces` keeps the results for later runs.
"""
