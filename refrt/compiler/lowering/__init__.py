"""How each operator is expressed in the tracer's tensors. Each is tested against its twin in `refrt.ops`."""
