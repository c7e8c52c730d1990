"""What all benchmarks share: options, timing, processes, tables and charts."""
