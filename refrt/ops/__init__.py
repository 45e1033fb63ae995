"""What every operator means: one decorated function each, in family modules.

`registry` holds the decorator, `signature` what a schema demands, and `kernel` joins the two to a node's attributes.
`failures` says where a kernel failed. A kernel checks what it is given with `checks` (attributes and host values),
`operands` (shapes and types) and `data_checks` (the values inside tensors). It adds up and multiplies with `sums`.
"""
