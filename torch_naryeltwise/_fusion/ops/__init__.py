"""The rules, each beside the code that it runs. `fusion.py` has the one form that they all make."""
