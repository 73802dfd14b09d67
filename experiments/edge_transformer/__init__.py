"""The Edge Transformer against its baselines and ablations; see docs/edge-study.md."""
