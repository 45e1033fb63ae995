"""onnxruntime's text generation: a loop around a language model that the node holds as subgraphs.

`models` feeds the subgraphs and keeps their caches, `rules` adjusts the scores of the next token, `beams` and `choices`
pick tokens, and `operators` joins them.
"""
