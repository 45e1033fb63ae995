"""From Python to machine code: the target, an LLVM IR builder, vector mathematics, the compiler and the native loop."""
