"""The Gradient operator, as a rewrite. `expansion` walks the graph, and `rules` has each operator's derivative."""
