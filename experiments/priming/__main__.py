"""`python -m experiments.priming --scale smoke|cpu|paper --out DIR`."""

import sys

from experiments import study
from experiments.priming.parts import PARTS

if __name__ == "__main__":
    sys.exit(study.main("priming", PARTS))
