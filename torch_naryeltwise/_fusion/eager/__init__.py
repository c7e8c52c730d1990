"""The front end of `fuse`: a copy of a model whose modules trace and cache their own graphs."""
