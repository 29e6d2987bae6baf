"""Finding, comparing and putting back the state of objects. Nothing here imports torch or the engine."""
