"""The tuned CPU provider: Python emits LLVM IR for each kernel, and a native loop runs a whole partition.

It is a back end of `refrt.compiler`. `backend` and `anchors` list commands of `kernels`, which `codegen` compiles.
`program` binds each run's arrays, and `runner` runs the commands.
"""

from refrt.providers.jit.provider import create_provider

__all__ = ["create_provider"]
