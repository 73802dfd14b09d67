"""The `compjax` command: argument parsing and printing only."""
