"""Graphs that are captured once as CUDA graphs, and then launched as a whole."""
