"""Saves the state of live objects, environments among them, and puts it back into those of a later process."""
