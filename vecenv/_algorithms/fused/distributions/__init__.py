"""Distributions over actions, one family a file."""
