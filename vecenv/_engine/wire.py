"""Commands and replies as bytes, for a shard in another process or on another machine."""

import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from vecenv._engine import info_tables
from vecenv._engine.failures import ContractError, Failure
from vecenv._engine.mailbox import Mailbox
from vecenv._engine.pickling import dump_command, dump_reply, loads
from vecenv._engine.rows import Rows
from vecenv._engine.shard import EnvFn, Reply, Shard
from vecenv._engine.shared_memory import attach
from vecenv._engine.snapshots import bad_info_value

# Pickling one NumPy scalar or small array costs microseconds. Both travel as plain Python values instead.
_SCALARS: list[Any] = [np.float64, np.float32, np.int64, np.int32, np.uint8, np.bool_]
_PLAIN: list[Any] = [float, float, int, int, int, bool]


def _pack_array(array: np.ndarray) -> Any:
    if array.dtype.kind in "biuf" and array.flags.c_contiguous and array.size:
        return array.shape, array.dtype.str, bytearray(array.data)
    return array


def _unpack_array(packed: Any) -> np.ndarray:
    return np.ndarray(*packed) if type(packed) is tuple else packed


_PACKERS = {kind: (plain, code) for code, (kind, plain) in enumerate(zip(_SCALARS, _PLAIN))}
_PACKERS[np.ndarray] = (_pack_array, len(_SCALARS))
_UNPACKERS = [*_SCALARS, _unpack_array]


def encode_command(command: str, indices: Sequence[int], args: tuple[Any, ...]) -> bytes:
    """The caller's half of a request."""
    where = (indices.start, indices.stop) if type(indices) is range else indices
    if command == "step" and type(args[0]) is np.ndarray and not args[0].dtype.hasobject:
        return pickle.dumps(("step array", where, _pack_array(args[0])), 5)
    # The arguments are pickled apart, so that a worker that cannot load them can still say so.
    return pickle.dumps((command, where, dump_command(args)), 5)


def encode_shared_step(indices: range, actions: np.ndarray, offset: int) -> bytes:
    """A step whose actions lie at `offset` in the shared memory. The same bytes serve step after step."""
    return pickle.dumps(("step shared", (indices.start, indices.stop), (actions.shape, actions.dtype.str, offset)), 5)


def decode_reply(data: bytes, indices: Sequence[int], rows: Rows | None) -> Reply:
    """The caller's half of a reply. Rows that came in the message are stored in `rows`."""
    if not data:
        return [{"TimeLimit.truncated": False} for _ in indices], {}, []
    if data.startswith(info_tables.MARK):
        return info_tables.unpack(data), {}, []
    values, reset_infos, failures, packed, exported = loads(data)
    for info, key, code in packed:
        info[key] = _UNPACKERS[code](info[key])
    if exported and rows:
        rows.absorb(indices, [_unpack_array(column) for column in exported])
    return values, reset_infos, failures


class Host:
    """The worker's half: runs encoded commands on a shard.

    :param inherited: the `env_fns`, where the worker was forked from the caller and needs no pickles.
    """

    def __init__(self, inherited: Mapping[int, EnvFn] | None = None) -> None:
        self._env_fns = dict(inherited or {})
        self.shard = Shard(0, self._env_fns, remote=True)
        self.mailbox: Mailbox | None = None
        self._memory: Any = None
        self._shared_step = b""
        self._tables = info_tables.TableWriter()
        self._shared_actions: Any = None

    def execute(self, data: bytes) -> bytes:
        """Run one command, and return the encoded reply."""
        if data == self._shared_step:
            return self.repeat_step()
        command, indices, args = loads(data)
        if type(indices) is tuple:
            indices = range(*indices)
        if command == "step shared":
            shape, dtype, offset = args
            actions = np.ndarray(shape, dtype, self._memory, offset)[indices.start : indices.stop]
            self._shared_step, self._shared_actions = data, (indices, actions)
            return self.repeat_step()
        if command == "step array":
            command, reply = "step", self.shard.step(indices, _unpack_array(args))
        else:
            try:
                args = loads(args)
                reply = getattr(self if command in ("load", "attach", "run") else self.shard, command)(indices, *args)
            except Exception as error:
                return dump_reply(([], {}, [Failure(indices[0], f"the unpacking of {command}()", error)], (), None))
        return self._encode(command, indices, reply)

    def repeat_step(self) -> bytes:
        """Step with the actions that are in the shared memory now, laid out as for the last shared step."""
        indices, actions = self._shared_actions
        values, reset_infos, failures = reply = self.shard.step(indices, actions.copy())
        if not (reset_infos or failures) and {*map(type, values)} == {dict}:
            for info in values:
                if len(info) != 1 or info["TimeLimit.truncated"] is not False:
                    return self._tables.pack(values) or self._encode("step", indices, reply)
            return b""  # nothing to tell but what is in the rows
        return self._encode("step", indices, reply)

    def _encode(self, command: str, indices: Sequence[int], reply: Reply) -> bytes:
        values, reset_infos, failures = reply
        packed = []
        if command == "step":
            for info in values:
                if type(info) is dict:
                    for key, value in info.items():
                        if type(value) in _PACKERS:
                            pack, code = _PACKERS[type(value)]
                            info[key] = pack(value)
                            packed.append((info, key, code))
        exported = None
        if command in ("step", "reset", "revive") and not self.shard.rows.shared:
            exported = [_pack_array(column) for column in self.shard.rows.export(indices, command != "step")]
        try:
            return dump_reply((values, reset_infos, failures, packed, exported))
        except Exception as error:
            failures = [*failures, *_unpicklable(command, indices, reply, error)]
            failed = {failure.index for failure in failures}
            values = [None if index in failed else value for index, value in zip(indices, values)]
            kept = set(map(id, values))
            reset_infos = {index: info for index, info in reset_infos.items() if index not in failed}
            packed = [entry for entry in packed if id(entry[0]) in kept]
            return dump_reply((values, reset_infos, failures, packed, exported if _picklable(exported) else None))

    def load(self, indices: Sequence[int], pickled: Mapping[int, bytes]) -> Reply:
        """Take on environments. Unpickling imports their modules, which `timeout` does not count."""
        self.shard.start = indices[0]
        for index, data in pickled.items():
            try:
                self._env_fns[index] = loads(data)
            except Exception:
                # Nobody waits for this reply, so fail again when the environment is built.
                self._env_fns[index] = lambda data=data: loads(data)()  # type: ignore[misc]
        return [], {}, []

    def run(self, indices: Sequence[int], function: Callable[[], None]) -> Reply:
        """Call a function that sets up the process."""
        function()
        return [], {}, []

    def attach(self, indices: Sequence[int], space: Any, n_envs: int, handle: Any, mailbox_at: int | None) -> Reply:
        """Set up the rows: in the shared memory `handle`, or privately if that is None."""
        self._memory = attach(handle) if handle else None
        if mailbox_at is not None:
            self.mailbox = Mailbox(self._memory, mailbox_at, len(indices))
        self.shard.rows = Rows(space, n_envs, self._memory)
        return [], {}, []


def _picklable(value: Any) -> bool:
    try:
        dump_reply(value)
    except Exception:
        return False
    return True


def _unpicklable(command: str, indices: Sequence[int], reply: Reply, error: Exception) -> list[Failure]:
    """Find which environments, and which keys, kept a reply from being pickled."""
    failures = []
    for index, value in [*zip(indices, reply[0]), *reply[1].items()]:
        if _picklable(value):
            continue
        if command == "call" or not isinstance(value, dict):
            problem = ContractError(
                f"answered with a {type(value).__name__} that cannot be pickled ({error}). "
                "Use env_method with a method that returns plain data.",
                TypeError,
            )
        else:
            problem = bad_info_value(next((key for key in value if not _picklable(value[key])), None), error)
        failures.append(Failure(index, f"{command}()", problem))
    return failures or [Failure(indices[0], f"the pickling of what {command}() returned", error)]
