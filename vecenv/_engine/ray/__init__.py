"""The transport to actors on a Ray cluster."""
