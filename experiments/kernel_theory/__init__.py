"""The kernel theory of compositional generalization (arXiv 2405.16391), claim by claim."""
