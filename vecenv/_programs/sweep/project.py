"""A run's private copy of the project. Between two launches, only what the run has written is kept."""

import os
import shutil
import stat
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from vecenv._files.file_events import is_within
from vecenv._programs.sweep import records

WORK, _COPIED = "work", "copied.json"
MAX_BYTES, MAX_FILES = 10**9, 20_000
_LEFT_OUT = ".git", "__pycache__"
# A folder that has one of these is a virtual environment or a sweep.
_MARKS = "pyvenv.cfg", "conda-meta", records.SWEEP


class Project:
    """:param shared: absolute paths within `root`, which are linked and not copied."""

    def __init__(self, root: Path, out: Path, shared: Collection[Path]) -> None:
        self.root, self._out, self.shared = root, out, shared

    def _parts(self, folder: Path) -> Iterator[Path]:
        """Each folder before what it holds."""
        for path in sorted(folder.iterdir()):
            if path in self.shared:
                yield path
            elif path.name in _LEFT_OUT or path == self._out or any(os.path.exists(path / mark) for mark in _MARKS):
                continue
            elif path.is_symlink() or path.is_file():
                yield path
            elif path.is_dir():
                yield from (path, *self._parts(path))

    def linked(self) -> list[str]:
        links = (each for each in self._parts(self.root) if each.is_symlink() and each not in self.shared)
        return [str(each.resolve()) for each in links if not is_within(str(self.root), each.resolve())]

    def check_size(self) -> None:
        sizes, counts = Counter[str](), Counter[str]()
        for number, path in enumerate((each for each in self._parts(self.root) if each not in self.shared), 1):
            part = path.relative_to(self.root).parts[0]
            sizes[part] += path.lstat().st_size
            counts[part] += 1
            if number > MAX_FILES:
                raise ValueError(
                    f"Each run gets a copy of {self.root}, which has more than the limit of {MAX_FILES:,} files. Link "
                    f"what runs only read, as with --share {counts.most_common(1)[0][0]}, or move it away."
                )
        if sizes.total() > MAX_BYTES:
            largest = sizes.most_common(3)
            raise ValueError(
                f"Each run gets a copy of {self.root}, which has more than the limit of {MAX_BYTES / 1e9:g} GB. Its "
                f"largest parts are {', '.join(f'{name} ({size / 1e6:,.0f} MB)' for name, size in largest)}. Link what "
                f"runs only read, as with --share {largest[0][0]}, or move it away."
            )

    def name_for_a_run(self, word: str) -> str:
        """If it names an existing file, return the name of its copy, or its whole path if it is not the project's."""
        with suppress(OSError, ValueError):
            if (os.path.isabs(word) or word.startswith(os.pardir)) and os.path.exists(word):
                path = os.path.normpath(os.path.join(os.path.realpath(os.path.dirname(word)), os.path.basename(word)))
                return os.path.relpath(path, self.root) if is_within(path, self.root) else path
        return word

    def lay_out(self, run: Path) -> Path:
        """Return the folder in which the run is to work."""
        keep_what_was_written(run)
        (work := run / WORK).mkdir()
        for path in self._parts(self.root):
            copy = work / path.relative_to(self.root)
            if path in self.shared or path.is_symlink():
                target = path.resolve()
                is_copied = path not in self.shared and is_within(str(target), self.root)
                copy.symlink_to(os.path.relpath(target, path.parent) if is_copied else target, path.is_dir())
            elif path.is_dir():
                copy.mkdir()
            else:
                shutil.copy2(path, copy)
        records.write(run / _COPIED, {name: _stamp(work / name) for name in _files_in(work)})
        for name in _files_in(run / records.FILES):
            _move(run / records.FILES / name, work / name)
        return work


def keep_what_was_written(run: Path) -> None:
    """The rest of the copy goes, since it may hold secrets."""
    work = run / WORK
    if (run / _COPIED).exists():
        copied = records.read(run / _COPIED)
        (run / records.FILES).mkdir(exist_ok=True)
        for name in _files_in(work):
            if copied.get(name) != _stamp(work / name):
                _move(work / name, run / records.FILES / name)
        (run / _COPIED).unlink()
    if work.exists():
        shutil.rmtree(work, onerror=_remove_read_only)


def _files_in(folder: Path) -> list[str]:
    """And the links, which are not followed."""
    found = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if name != "__pycache__"]
        links = [name for name in folders if os.path.islink(os.path.join(parent, name))]
        found += [os.path.relpath(os.path.join(parent, name), folder) for name in (*names, *links)]
    return found


def _stamp(path: Path) -> list[int]:
    return [(status := path.lstat()).st_size, status.st_mtime_ns]


def _move(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    os.replace(source, target)


def _remove_read_only(_: object, path: str, __: object) -> None:
    for each in (os.path.dirname(path), path):
        os.chmod(each, stat.S_IRWXU)
    if os.path.isdir(path):
        shutil.rmtree(path)
    else:
        os.remove(path)
