"""Memory shared with workers. It has no name in any file system, so no crash can leave it behind."""

import mmap
import os
import sys
import tempfile
import uuid
from typing import Any

from vecenv._platform import LINUX


class SharedMemory:
    """Opened empty before the workers start, so that they inherit it, and sized once the spaces are known."""

    def __init__(self) -> None:
        self.descriptors: tuple[int, ...] = ()
        self.handle: tuple[Any, int] | None = None
        if LINUX and hasattr(os, "memfd_create"):
            # Unlike /dev/shm, which Docker limits to 64 MB, this has no size limit of its own.
            self.descriptors = (os.memfd_create("vecenv"),)
        elif sys.platform != "win32":
            with tempfile.TemporaryFile() as file:
                self.descriptors = (os.dup(file.fileno()),)

    def allocate(self, size: int) -> mmap.mmap:
        """Return `size` bytes, all backed now: a shortage is an OSError here, not a bus error later."""
        for descriptor in self.descriptors:
            with open(descriptor, "wb", closefd=False) as file:
                file.write(bytes(size))
        handle = (self.descriptors[0] if self.descriptors else f"vecenv-{uuid.uuid4().hex}", size)
        memory = attach(handle)
        self.handle = handle
        return memory

    def close(self) -> None:
        """Let go of the descriptor. The mapping goes with the last array that uses it."""
        for descriptor in self.descriptors:
            os.close(descriptor)
        self.descriptors = ()


def attach(handle: tuple[Any, int]) -> mmap.mmap:
    """Map the memory that `SharedMemory.handle` names."""
    source, size = handle
    if sys.platform == "win32":
        return mmap.mmap(-1, size, tagname=source)
    return mmap.mmap(source, size)
