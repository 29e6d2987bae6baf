"""The transport to worker processes on this machine."""
