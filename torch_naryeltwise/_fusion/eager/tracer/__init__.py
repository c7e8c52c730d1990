"""From one call of a module to a graph. `tracing.py` is the entry."""
