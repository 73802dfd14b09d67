"""Keyword priming in pretrained language models (arXiv 2504.09522)."""
