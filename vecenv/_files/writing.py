"""Writes files that are never half there."""

import errno
import os
import stat
import sys
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from vecenv._data.types import PathLike
from vecenv._files.reading import retry_while_locked


def remove(path: Path) -> None:
    """Delete a file, if it is there."""
    retry_while_locked(path.unlink, missing_ok=True)


@contextmanager
def naming_on_failure(path: Path) -> Iterator[None]:
    """The system's error for a full disk names no file."""
    try:
        yield
    except OSError as error:
        if error.errno and not error.filename:
            error.filename = str(path)
        raise


def _create_like(path: Path, others: Iterable[Path]) -> BinaryIO:
    """Create a file with the permissions and the group of the first of `others` that exists, from its first byte on."""
    status = next((other.stat() for other in others if other.is_file()), None)
    if status is None or os.name == "nt":
        return open(path, "wb")
    file = open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600))  # noqa: SIM115
    with suppress(OSError):  # not a member of that group
        os.chown(path, -1, status.st_gid)
    with suppress(OSError):  # some mounted drives have no permissions
        os.chmod(path, stat.S_IMODE(status.st_mode))
    return file


def write_durably(path: Path, content: bytes | memoryview | Callable[[BinaryIO], object], *like: Path) -> None:
    """Create `path` from bytes or by a function that writes, and get it onto the disk.

    :param like: it gets the permissions of the first of these that exists.
    """
    with naming_on_failure(path), _create_like(path, like) as file:
        if callable(content):
            content(file)
        else:
            file.write(content)
        file.flush()
        try:
            os.fsync(file.fileno())
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):  # some mounted drives cannot
                raise


def move(source: Path, target: Path) -> None:
    """Rename over `target` in one step, and get the new name onto the disk."""
    retry_while_locked(os.replace, source, target)
    with suppress(OSError):  # folders cannot be opened everywhere
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def is_held(path: Path) -> bool:
    """Whether a new file under that name would not do: it is a device, or is empty, or this process has it open."""
    with suppress(OSError):
        status = path.stat()
        if not (stat.S_ISREG(status.st_mode) and status.st_size):
            return True
    return bool(_descriptors_of(path))


def _descriptors_of(path: PathLike) -> list[int]:
    """Those with which this process has the file open. Windows does not list them."""
    found = []
    for descriptor in map(int, os.listdir("/dev/fd") if os.path.isdir("/dev/fd") else ()):
        with suppress(OSError):  # that of the listing itself is closed by now
            if os.path.samestat(os.stat(path), os.fstat(descriptor)):
                found.append(descriptor)
    return found


def is_open_for_writing(path: PathLike) -> bool:
    if sys.platform == "win32":
        return False
    import fcntl

    return any(fcntl.fcntl(each, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY for each in _descriptors_of(path))


def replace_file(path: Path, content: bytes | Callable[[BinaryIO], object]) -> None:
    """Give `path` new content, or leave it as it was."""
    path = Path(os.path.realpath(path))
    staged = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.staged")
    try:
        write_durably(staged, content, path)
        move(staged, path)
    except FileNotFoundError as error:
        raise FileNotFoundError(error.errno, error.strerror, str(path)) from None
    finally:
        remove(staged)
