"""Loaders of public data sets, which are fetched or read from `COMPJAX_DATA`."""
