"""The run folder, which is the only state. `docs/run-folder.md` specifies its format."""
