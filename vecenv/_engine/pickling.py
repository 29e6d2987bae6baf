"""Pickling between caller and worker: the C pickler where it is enough, cloudpickle where it is not."""

import io
import pickle
import sys
from functools import reduce
from pickle import loads

import cloudpickle

__all__ = ["dump_command", "dump_reply", "loads", "reply_if_possible"]


def _from_main(qualname: str) -> object:
    return reduce(getattr, qualname.split("."), sys.modules["__main__"])


class _ReplyPickler(cloudpickle.Pickler):
    def reducer_override(self, obj: object) -> object:
        # The caller has the script's classes already. A copy sent back would overwrite their methods.
        if isinstance(obj, type) and obj.__module__ == "__main__" and "<locals>" not in obj.__qualname__:
            return _from_main, (obj.__qualname__,)
        return super().reducer_override(obj)


def dump_command(value: object) -> bytes:
    """Pickle for a worker, which has never imported the caller's `__main__`."""
    try:
        data = pickle.dumps(value, 5)
        if b"__main__" not in data:
            return data
    except Exception:
        pass
    return cloudpickle.dumps(value, 5)


def dump_reply(value: object) -> bytes:
    """Pickle for the caller."""
    try:
        return pickle.dumps(value, 5)
    except Exception:
        stream = io.BytesIO()
        _ReplyPickler(stream, 5).dump(value)
        return stream.getvalue()


def reply_if_possible(value: object) -> bytes:
    """Empty if it has no pickle."""
    try:
        return dump_reply(value)
    except Exception:
        return b""
