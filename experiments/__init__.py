"""Studies and benchmarks: thin scripts over the library, run with `python -m`."""
