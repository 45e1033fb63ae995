"""Finds what is wrong with one model, without a second model or runtime.

`examine` leads. It watches a `run` on each data set, and asks `file_rules` and `node_rules` what breaks the spec,
`declarations` what the run contradicts, `sizes` about dynamic axes, `numbers` about NaN and overflow, and `notes` for
the rest. `summary` and `page` present the `findings`.
"""
