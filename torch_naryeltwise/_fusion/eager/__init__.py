"""The front end of `fuse`: a copy of a model whose modules trace and cache their own graphs.

Three checks decide whether a graph may answer a call:

- The call's kind (tracer/call.py) covers the arguments' structure, types, ranks and devices, their
  flags, and autocast.
- The snapshot (csrc/python/snapshot.cpp) covers attributes, globals, closures and hooks, and each
  weight's type, device and layout.
- Inside the graph, guards and graph/layouts.py cover the sizes and layouts that the model branched
  on, or on which one of its own calls, such as `view`, would fail.
"""
