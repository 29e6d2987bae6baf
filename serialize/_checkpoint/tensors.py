"""torch's files, read without running code and within limits."""

import io
import warnings
import zipfile
from typing import Any

import torch

from vecenv.wrappers._statistics.inert_pickle import MAX_BYTES

_MAX_PICKLE_BYTES = 2**23


def unpacked_size(archive: zipfile.ZipFile) -> int:
    return sum(member.file_size for member in archive.infolist())


def load_tensors(content: bytes) -> Any:
    """Return tensors in plain containers, on the CPU. Raise `ValueError` for anything else."""
    # Before version 2.6, torch ran the code in a tar file even with `weights_only`. It never writes one.
    if not content.startswith((b"PK", b"\x80")) or content[257:262] == b"ustar":
        raise ValueError("its weights are damaged")
    try:
        if content.startswith(b"PK"):
            with zipfile.ZipFile(io.BytesIO(content)) as archive:
                pickles = [each.file_size for each in archive.infolist() if each.filename.endswith(".pkl")]
                if unpacked_size(archive) > len(content) + MAX_BYTES or sum(pickles) > _MAX_PICKLE_BYTES:
                    raise MemoryError
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about the storages in a plain pickle of a tensor
            return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except MemoryError:
        raise ValueError(
            f"its weights unpack to over the limit of {MAX_BYTES // 2**20} MiB more than they take"
        ) from None
    except Exception as error:
        raise ValueError("its weights are damaged, or hold something other than tensors") from error


def tensor_bytes(value: object) -> bytes:
    torch.save(value, stream := io.BytesIO())
    return stream.getvalue()
