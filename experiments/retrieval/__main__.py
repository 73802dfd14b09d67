"""`python -m experiments.retrieval --scale smoke|cpu|paper --out DIR`."""

import sys

from experiments import study
from experiments.retrieval.parts import PARTS

if __name__ == "__main__":
    sys.exit(study.main("retrieval", PARTS))
