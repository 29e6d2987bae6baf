"""A checkpoint folder, in which the manifest decides which files count.

A save writes its files under staging names, replaces the manifest, and only then moves them into place.
A reader takes whichever copy matches the manifest's checksum. So at every instant there is one whole
checkpoint, the old or the new.
"""

import hashlib
import json
import re
import uuid
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from vecenv._errors import warn
from vecenv._files import (
    BadFileError,
    check_start,
    move,
    naming,
    open_file,
    read_bytes,
    remove,
    replace_file,
    write_durably,
)

MANIFEST, MODEL, STATISTICS, REPLAY_BUFFER = "manifest.json", "model.pkl", "vec_normalize.pkl", "replay_buffer.pkl"
PROGRESS = "progress.pkl"
FORMAT, VERSION = "vecenv-checkpoint", 2
_MAX_MANIFEST_BYTES = 2**30
_OURS = r"model\.pkl|vec_normalize(_\d+)?\.pkl|replay_buffer\.pkl|progress\.pkl"
_STAGED = re.compile(rf"\.({_OURS}|manifest\.json)\.[0-9a-f]+\.staged")


def _checksum(file: BinaryIO) -> str:
    digest = hashlib.sha256()
    while block := file.read(2**20):
        digest.update(block)
    file.seek(0)
    return digest.hexdigest()


def _staged(folder: Path, name: str, tag: str) -> Path:
    return folder / f".{name}.{tag[:16]}.staged"


def read_manifest(folder: Path) -> dict[str, Any]:
    """Return the manifest, with its format and list of files checked."""
    path = folder / MANIFEST
    data = read_bytes(path, _MAX_MANIFEST_BYTES)
    with naming(path):
        try:
            manifest = json.loads(data)  # from bytes, it detects UTF-16 and skips a byte order mark
        except RecursionError:
            raise ValueError("it is nested too deeply") from None
        except ValueError as error:
            raise ValueError(f"it is cut short, or is not valid JSON ({error})") from None
        if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
            raise ForeignManifestError(f"{path} cannot be read: it is not the manifest of a vecenv checkpoint.")
        version: Any = manifest.get("format_version")
        if type(version) not in (int, float) or version < 1 or version % 1:
            raise ValueError(f"its format_version is {version!r}, where a whole number is expected")
        if version > VERSION:
            raise ValueError(
                f"it has the newer format version {version}, and this vecenv reads up to {VERSION}. Upgrade vecenv"
            )
        files = manifest.get("files")
        if not isinstance(files, dict) or MODEL not in files:
            raise ValueError(f"its list of files lacks {MODEL}")
        for name, entry in files.items():
            if not (re.fullmatch(_OURS, name) and isinstance(entry, dict) and type(entry.get("size")) is int):
                raise ValueError(f"its entry for the file {name!r} is damaged")
            if not re.fullmatch("[0-9a-f]{64}", str(entry.get("sha256"))):
                raise ValueError(f"its checksum of {name} is damaged")
    return manifest


class ForeignManifestError(BadFileError):
    """Some other program's manifest.json."""


def write_folder(
    folder: Path, manifest: dict[str, Any], files: Mapping[str, bytes | Callable[[BinaryIO], Any]]
) -> None:
    """Replace the checkpoint in `folder`. Other files there are kept."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        previous = list(read_manifest(folder)["files"])
    except ForeignManifestError:
        raise FileExistsError(f"{folder / MANIFEST} belongs to something else. Save to another folder.") from None
    except (FileNotFoundError, BadFileError):
        previous = []
    entries: dict[str, dict[str, Any]] = {}
    try:
        for name, content in files.items():
            draft = _staged(folder, name, uuid.uuid4().hex)
            write_durably(draft, content)
            with open_file(draft) as file:
                entries[name] = {"sha256": _checksum(file), "size": draft.stat().st_size}
            move(draft, _staged(folder, name, entries[name]["sha256"]))
        whole = {"format": FORMAT, "format_version": VERSION, **manifest, "files": entries}
        if len(text := json.dumps(whole, indent=2, allow_nan=False).encode() + b"\n") > _MAX_MANIFEST_BYTES:
            raise ValueError(f"The bounds of the spaces are too many for {MANIFEST}. Give their elements equal bounds.")
        replace_file(folder / MANIFEST, text)
    except BaseException:
        with suppress(OSError):  # on a full disk, give the room back
            _remove_staged(folder)
        raise
    for name, entry in entries.items():
        try:
            move(_staged(folder, name, entry["sha256"]), folder / name)
        except PermissionError:
            warn(
                f"Another program holds {folder / name} open. vecenv loads the new checkpoint; others see the old file."
            )
    for name in previous:
        if name not in entries:
            remove(folder / name)
    _remove_staged(folder)


def _remove_staged(folder: Path) -> None:
    """Delete what saves that were cut off left behind, unless the manifest depends on it."""
    needed = set()
    with suppress(FileNotFoundError, BadFileError):
        needed = {_staged(folder, name, entry["sha256"]) for name, entry in read_manifest(folder)["files"].items()}
    for path in folder.iterdir():
        if _STAGED.fullmatch(path.name) and path not in needed:
            remove(path)


def remove_folder(folder: Path) -> None:
    """Delete a checkpoint, and its folder unless other files are in it."""
    names = list(read_manifest(folder)["files"])
    for name in [*names, MANIFEST]:  # the manifest last: until then it reports the others as missing
        remove(folder / name)
    _remove_staged(folder)
    with suppress(OSError):
        folder.rmdir()


@contextmanager
def open_folder(folder: Path, optional: Container[str] = ()) -> Iterator[tuple[dict[str, Any], dict[str, BinaryIO]]]:
    """Yield the manifest and its files, verified and open, all from one save.

    :param optional: which of `REPLAY_BUFFER` and `PROGRESS` are wanted.
    """
    manifest = read_manifest(folder)
    while True:
        with ExitStack() as stack:
            try:
                files = {
                    name: _open_verified(folder, name, entry, stack)
                    for name, entry in manifest["files"].items()
                    if name in optional or name not in (REPLAY_BUFFER, PROGRESS)
                }
            except (FileNotFoundError, BadFileError):
                before, manifest = manifest, read_manifest(folder)
                if manifest == before:
                    raise
                continue  # a save overtook this reader
            yield manifest, files
            return


def is_copy(path: Path, entry: dict[str, Any]) -> bool:
    """Whether the file has the size and the checksum in a manifest's entry."""
    with suppress(FileNotFoundError):
        if path.is_file() and path.stat().st_size == entry["size"]:
            with open_file(path) as file:
                return _checksum(file) == entry["sha256"]
    return False


def _open_verified(folder: Path, name: str, entry: dict[str, Any], stack: ExitStack) -> BinaryIO:
    path = folder / name
    # The staged copy first: the other order could miss a file that is being moved into place.
    with suppress(FileNotFoundError):
        file = stack.enter_context(open_file(_staged(folder, name, entry["sha256"])))
        if _checksum(file) == entry["sha256"]:
            return file
    try:
        file = stack.enter_context(open_file(path))
    except FileNotFoundError:
        for renamed in folder.iterdir():  # such as a second download's "model (1).pkl"
            if is_copy(renamed, entry):
                return stack.enter_context(open_file(renamed))
        raise FileNotFoundError(f"{path} is missing, though {MANIFEST} lists it. Copy the whole folder.") from None
    with naming(path):
        check_start(file.read(100))
        size = file.seek(0, 2)
        if size < entry["size"]:
            raise ValueError(
                f"it is cut short, at {size} of {entry['size']} bytes, and fails its checksum. Copy it again"
            )
        file.seek(0)
        if size != entry["size"] or _checksum(file) != entry["sha256"]:
            raise ValueError(f"it does not match the checksum in {MANIFEST}: it is damaged, or from another save")
    return file
