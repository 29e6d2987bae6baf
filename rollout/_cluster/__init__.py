"""Collectors in Ray actors, with inference beside their environments, and the algorithms that they feed."""
