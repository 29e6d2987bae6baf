"""Decides whether an object or a function is one that a fast path can stand in for."""
