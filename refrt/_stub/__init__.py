"""The only native code that refrt ships, built on first use with the system's C compiler.

`library.c` lets native code call refrt, and `redirect.c` leads programs to it under `refrt exec`.
"""

from refrt._stub.building import library_path
from refrt._stub.redirecting import redirecting_variables

__all__ = ["library_path", "redirecting_variables"]
