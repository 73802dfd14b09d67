"""Every speed that the docs report: `python -m experiments.benchmarks`."""
