"""`fuse(cuda_graphs=True)`: fused graphs that are captured once, and then launched as a whole."""
