"""Writing and reading a checkpoint folder; see docs/formats.md."""
