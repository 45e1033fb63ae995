"""The judge: it tells a fault from rounding.

`program` runs a graph node by node, and `literal` does so in the model's types and in float64. One node is judged by
`bounds`, against the model that `error_table` gives its operator. A graph is judged by `envelope`, against runs that
`noise` disturbs. `trial` applies both to a backend, and `agreement` to two sets of outputs. `overflow` and `validity`
find what is wrong with the model itself.
"""
