"""The benchmarks of single ops. `python -m bench` runs their workload."""
