"""onnxruntime's C API for applications: the slots that make and run sessions, one family of objects a module.

A function in CamelCase is the slot of that name. Values, types and allocators are those of `refrt_capi.api`, which
plugins use too. The stub in `refrt._stub` calls `entry`.
"""
