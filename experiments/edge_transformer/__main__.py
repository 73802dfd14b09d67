"""`python -m experiments.edge_transformer --scale smoke|cpu|paper --out DIR`."""

import sys

from experiments import study
from experiments.edge_transformer.parts import PARTS

if __name__ == "__main__":
    sys.exit(study.main("edge_transformer", PARTS))
