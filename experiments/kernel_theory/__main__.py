"""`python -m experiments.kernel_theory --scale smoke|cpu|paper --out DIR`."""

import sys

from experiments import study
from experiments.kernel_theory.parts import PARTS

if __name__ == "__main__":
    sys.exit(study.main("kernel_theory", PARTS))
