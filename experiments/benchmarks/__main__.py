"""`python -m experiments.benchmarks`."""

from experiments.benchmarks.command import main

main()
