"""Converts a model to float16 or int8, and searches for the nodes that must stay in float32.

`original` prepares the model and `survey` watches it run. `guards` keeps nodes whatever the error, `sensitivity` ranks
the others, and `search` chooses among them by trying. `float16` and `int8` make each model that is tried, `checks`
measures it, and `conversion` leads.
"""
