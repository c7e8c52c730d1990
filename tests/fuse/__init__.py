"""`fuse` and `explain`."""
