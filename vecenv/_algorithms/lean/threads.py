"""Runs small networks on one thread, where that gives the same bits.

torch shares even a 16x64 matrix product among its threads. That takes twice as long as doing it on one, and ten
times as long while a worker process has the other core.
"""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch

# Above this many multiplications, a second thread pays.
_SMALL_PRODUCT = 2**19
# From this many elements on, torch splits element-wise operations too, and the split may change their rounding.
_SMALL_TENSOR = 2**15


@cache
def _thread_setters() -> tuple[Any, Callable[[int], int]]:
    """Return OpenMP's and MKL's. `torch.set_num_threads` changes other settings of MKL for good, and so later bits."""
    library = ctypes.CDLL(torch._C.__file__)
    return getattr(library, "omp_set_num_threads", None), getattr(library, "MKL_Set_Num_Threads_Local", lambda _: 0)


class OneThread:
    """Within a `with` block, torch uses one thread where it can be told to. Other Python threads are not affected."""

    def __init__(self, n_rows: int = 2) -> None:
        self._threads = torch.get_num_threads() if n_rows > 1 else 1  # torch does not share out a single row

    def __enter__(self) -> None:
        if self._threads > 1 and (setters := _thread_setters())[0]:
            self._mkl_threads = setters[1](1)
            setters[0](1)

    def __exit__(self, *_: object) -> None:
        if self._threads > 1 and (setters := _thread_setters())[0]:
            setters[0](self._threads)
            setters[1](self._mkl_threads)


class SmallInference(OneThread):
    """It also records no gradients."""

    def __enter__(self) -> None:
        self._gradients = torch.is_grad_enabled()
        torch._C._set_grad_enabled(False)  # a tenth of the time of no_grad()
        if self._threads > 1:
            super().__enter__()

    def __exit__(self, *_: object) -> None:
        torch._C._set_grad_enabled(self._gradients)
        if self._threads > 1:
            super().__exit__()


def suits_one_thread(n_rows: int, weights: Sequence[torch.Size]) -> bool:
    """Whether linear layers with weights of these shapes are faster on one thread, and give the same bits there."""
    threads = torch.get_num_threads()
    can_switch = threads == 1 or _thread_setters()[0] is not None
    return can_switch and all(_suits(n_rows, shape[0], shape[1], threads) for shape in weights)


@cache
def _suits(n_rows: int, n_outputs: int, n_inputs: int, n_threads: int) -> bool:
    if n_rows * n_outputs * n_inputs > _SMALL_PRODUCT or n_rows * max(n_outputs, n_inputs) >= _SMALL_TENSOR:
        return False
    if n_threads == 1 or not n_rows:
        return True
    # The order of a product's additions depends on its shape, not on its values. So random values reveal it.
    generator = torch.Generator().manual_seed(0)
    for _ in range(1 + 64 // (n_rows * n_outputs)):
        shapes = (n_rows, n_inputs), (n_outputs, n_inputs), (n_outputs,)
        operands = [torch.randn(shape, generator=generator, dtype=torch.float32) for shape in shapes]
        with SmallInference(n_rows):
            alone = torch.nn.functional.linear(*operands)
        if not torch.equal(alone, torch.nn.functional.linear(*operands)):
            return False
    return True
