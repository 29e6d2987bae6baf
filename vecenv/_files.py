"""Reading files with errors that name them, and writing files that are never half there."""

import errno
import json
import os
import stat
import sys
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from vecenv._types import PathLike

_PATIENCE_SECONDS = 10.0 if os.name == "nt" else 0.0
_T = TypeVar("_T")
# Within these, a JSON text is parsed in under a second, and takes under 200 MB besides itself.
_MAX_JSON_CONTAINERS, _MAX_JSON_VALUES = 200_000, 4_000_000


class BadFileError(ValueError):
    """A file is there, but cannot be used. The message names it, and the cause."""


@contextmanager
def naming(path: object) -> Iterator[None]:
    """Turn `ValueError("it is cut short")` into an error that names `path`."""
    try:
        yield
    except BadFileError:
        raise
    except ValueError as error:
        raise BadFileError(f"{path} cannot be read: {str(error).rstrip('.')}.") from error


def as_path(path: PathLike) -> Path:
    """A user's path, with `~` for the home folder."""
    return Path(path).expanduser()


def check_start(start: bytes) -> None:
    """Recognise, from its first bytes, a file that never had its content."""
    if not start:
        raise ValueError("it is empty. Save or copy it again")
    if start.removeprefix(b"\xef\xbb\xbf").startswith(b"version https://git-lfs"):
        raise ValueError("it is a Git LFS pointer, not the file itself. Run `git lfs pull`")


def retry_while_locked(action: Callable[..., _T], *args: object, **kwargs: object) -> _T:
    """Open, rename or delete a file. Windows refuses for as long as a reader or a virus scanner has it open."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            return action(*args, **kwargs)
        except PermissionError:
            if time.monotonic() >= deadline:
                raise
            time.sleep(0.003)


def open_file(path: Path) -> BinaryIO:
    """Open for reading."""
    return open(path, "rb") if path.is_dir() else retry_while_locked(lambda: open(path, "rb"))


def remove(path: Path) -> None:
    """Delete a file, if it is there."""
    retry_while_locked(path.unlink, missing_ok=True)


def check_size(size: int, limit: int) -> None:
    if size > limit:
        raise ValueError(f"it is larger than the limit of {limit / 2**20:g} MiB")


def read_bytes(path: Path, limit: int) -> bytes:
    """Return the content of a file of at most `limit` bytes."""
    with naming(path), open_file(path) as file:
        check_size(os.fstat(file.fileno()).st_size, limit)
        data = file.read(limit + 1 if not path.is_file() else -1)  # a device has no size, and may have no end
        check_size(len(data), limit)
        check_start(data[:100])
    return data


def parse_json(chunks: Iterable[bytes]) -> Any:
    """Raise as soon as the text is seen to hold too many values. It may be in any of JSON's encodings."""
    kept, containers, values = [], 0, 0
    for chunk in chunks:
        containers += chunk.count(b"[") + chunk.count(b"{") + chunk.count(b'"') // 2
        values += chunk.count(b",")
        if containers > _MAX_JSON_CONTAINERS or values > _MAX_JSON_VALUES:
            raise ValueError(
                f"it holds more than the limit of {_MAX_JSON_CONTAINERS:,} lists, objects and texts, or of "
                f"{_MAX_JSON_VALUES:,} values"
            )
        kept.append(chunk)
    try:
        return json.loads(b"".join(kept))
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    except ValueError as error:
        raise ValueError(f"it is cut short, or is not valid JSON ({error})") from None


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
        content(file) if callable(content) else file.write(content)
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
            found += [descriptor] * os.path.samestat(os.stat(path), os.fstat(descriptor))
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
