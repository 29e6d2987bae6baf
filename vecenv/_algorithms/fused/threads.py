"""How many threads the matrix products of an update get. That depends on sizes, never on the machine's load."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import scipy.linalg.cython_blas  # noqa: F401 (the BLAS that Numba calls, which must be loaded to be found)
import threadpoolctl
import torch

# These count the multiplications of an update's largest matrix product.
#: Up to here, BLAS keeps to one thread by itself.
SMALL_PRODUCT = 2**18
# From here on, a second thread pays.
SHARED_PRODUCT = 2**22


@cache
def _blas_libraries() -> list[threadpoolctl.LibController]:
    return threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers


@contextmanager
def blas_threads(largest_product: int) -> Iterator[None]:
    """Let large matrix products use as many threads as torch would, and small ones a single thread."""
    wanted = torch.get_num_threads() if largest_product >= SHARED_PRODUCT else 1
    changed = [(library, count) for library in _blas_libraries() if (count := library.num_threads) != wanted]
    try:
        for library, _ in changed:
            library.set_num_threads(wanted)
        yield
    finally:
        for library, count in changed:
            library.set_num_threads(count)
