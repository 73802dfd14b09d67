"""What noticing structure costs a dense retriever (arXiv 2604.16351)."""
