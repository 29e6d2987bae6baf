"""Compiling and caching kernels, and the threads and the memory that they work with."""
