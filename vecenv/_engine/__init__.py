"""Shards, transports and the scheduler; see docs/architecture.md. Nothing here imports SB3 or torch."""
