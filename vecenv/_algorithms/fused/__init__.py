"""`fused=True`: SB3's algorithms on compiled kernels, with gradients by hand. They keep its run up to rounding.

Importing a module here imports Numba and loads its kernels, so that happens only for a model that asks for it.
"""
