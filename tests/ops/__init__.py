"""The ops, called by hand."""
