"""Sessions. `builder.py` makes one from `options.py`, and `session.py` is its public face. Beneath that:

calls/       One run: checks feeds and bindings, picks a plan, and hands the results over.
planning/    Once for each set of outputs: passes, placement and compilation, down to a plan.
execution/   A plan's steps over numbered slots, and the executor that runs them.
capture/     Recording and replay of a run.
ep_context/  Saving and loading of compiled models.
"""
