"""PlanCache, and how their steps run. Nothing here knows of names, feeds or sessions."""
