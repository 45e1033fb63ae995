"""From a model to a plan, once for each set of outputs: passes, placement and compilation."""
