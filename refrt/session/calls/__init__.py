"""The border of one run: from a caller's feeds and bindings to a plan's inputs, and from its results back."""
