"""Commands and replies as bytes, for a shard in another process or on another machine."""

import mmap
import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import numpy as np
from gymnasium import Space

from vecenv._data.types import EnvFn
from vecenv._engine import script_globals
from vecenv._engine.failures import ContractError, Failure
from vecenv._engine.pickling import dump_command, dump_reply, loads, reply_if_possible
from vecenv._engine.protocol import Command, Invoke, Reply, Reset, Restart, Step
from vecenv._engine.shard import Shard
from vecenv._engine.snapshots import bad_info_value
from vecenv._engine.step_buffer import StepBuffer
from vecenv._engine.top_level import UNSENT, deliver

# Pickling one NumPy scalar or small array costs microseconds. Both travel as plain Python values instead.
_SCALARS: list[Any] = [np.float64, np.float32, np.int64, np.int32, np.uint8, np.bool_]
_PLAIN: list[Any] = [float, float, int, int, int, bool]


def _pack_array(array: np.ndarray) -> object:
    if array.dtype.kind in "biuf" and array.flags.c_contiguous and array.size:
        return array.shape, array.dtype.str, bytearray(array.data)
    return array


def _unpack_array(packed: Any) -> np.ndarray:
    return np.ndarray(*packed) if type(packed) is tuple else packed


_PACKERS = {kind: (plain, code) for code, (kind, plain) in enumerate(zip(_SCALARS, _PLAIN))}
_PACKERS[np.ndarray] = (_pack_array, len(_SCALARS))
_UNPACKERS = [*_SCALARS, _unpack_array]


@dataclass
class Load(Command):
    """Take on environments. Unpickling imports their modules, which `timeout` does not count."""

    env_fns: Mapping[int, bytes]
    #: What the script has set in those modules.
    settings: bytes
    #: Does first what the script's top level does for SB3's workers.
    set_up: Callable[[], object]


@dataclass
class Attach(Command):
    """Set up the step buffer: in the memory that `open_memory` maps, or privately if that is None."""

    space: Space
    n_envs: int
    open_memory: Callable[[], mmap.mmap] | None = None
    prepare_process: Callable[[], None] | None = None
    #: Where in that memory the worker's mailboxes are, if it has any.
    mail: slice | None = None


@dataclass
class SharedStep(Command):
    """A step whose actions lie at `offset` in the shared memory. The same bytes serve step after step."""

    shape: tuple[int, ...]
    dtype: np.dtype
    offset: int


def encode_command(command: Command) -> bytes:
    """The caller's half of a request. A worker that cannot load the command can still say whose it is."""
    return pickle.dumps((command.indices[0], command.moment, dump_command(command)), 5)


def decode_reply(data: bytes, command: Command, buffer: StepBuffer | None) -> Reply:
    """The caller's half of a reply. Results that came in the message are stored in `buffer`."""
    if not data:
        return Reply([{"TimeLimit.truncated": False} for _ in command.indices], {}, [])
    values, reset_infos, failures, packed, exported, records = loads(data)
    deliver(records)
    for info, key, code in packed:
        info[key] = _UNPACKERS[code](info[key])
    if exported and buffer:
        buffer.absorb(command.indices, [_unpack_array(column) for column in exported])
    return Reply(values, reset_infos, failures)


class Host:
    """The worker's half: runs encoded commands on a shard.

    :param inherited: the `env_fns`, where the worker was forked from the caller and needs no pickles.
    """

    _shared_step: Step

    def __init__(self, inherited: Mapping[int, EnvFn] | None = None) -> None:
        self._env_fns = dict(inherited or {})
        self.shard = Shard(0, self._env_fns, remote=True)
        self.memory: mmap.mmap | None = None
        self.mail: slice | None = None
        self._shared_message = b""

    def execute(self, data: bytes) -> bytes:
        """Run one command, and return the encoded reply."""
        if data == self._shared_message:
            return self._repeat_step()
        index, moment, pickled = loads(data)
        try:
            match command := loads(pickled):
                case SharedStep(indices, shape, dtype, offset):
                    actions = np.ndarray(shape, dtype, self.memory, offset)[indices[0] : indices[-1] + 1]
                    self._shared_message, self._shared_step = data, Step(indices, actions)
                    return self._repeat_step()
                case Load(indices, env_fns, packed, set_up):
                    self.shard.start = indices[0]
                    self._env_fns.update(_load(env_fns, packed, set_up))
                case Attach(_, space, n_envs, open_memory, prepare_process, mail):
                    self.memory, self.mail = open_memory() if open_memory else None, mail
                    self.shard.buffer = StepBuffer(space, n_envs, self.memory)
                    if prepare_process:
                        prepare_process()
        except Exception as error:
            return dump_reply(([], {}, [Failure(index, f"the unpacking of {moment}", error)], (), None, []))
        return self._encode(command, self.shard.execute(command))

    def _repeat_step(self) -> bytes:
        step = self._shared_step
        values, reset_infos, failures = reply = self.shard.step(step.indices, step.actions.copy())
        if not (reset_infos or failures or UNSENT):
            for info in values:
                if type(info) is not dict or len(info) != 1 or info["TimeLimit.truncated"] is not False:
                    break
            else:
                return b""  # nothing to tell but what is in the buffer
        return self._encode(step, Reply(*reply))

    def _encode(self, command: Command, reply: Reply) -> bytes:
        indices, stepped, (values, reset_infos, failures) = command.indices, isinstance(command, Step), reply
        packed = []
        if stepped:
            for info in values:
                if type(info) is dict:
                    for key, value in info.items():
                        if type(value) in _PACKERS and type(key) is str:  # others may not equal their copies
                            pack, code = _PACKERS[type(value)]
                            info[key] = pack(value)
                            packed.append((info, key, code))
        exported, records = None, UNSENT[:]
        del UNSENT[: len(records)]
        if isinstance(command, Step | Reset | Restart) and not self.shard.buffer.shared:
            exported = [_pack_array(column) for column in self.shard.buffer.export(indices, not stepped)]
        try:
            return dump_reply((values, reset_infos, failures, packed, exported, records))
        except Exception as error:
            failures = [*failures, *_unpicklable(command, reply, error)]
            failed = {failure.index for failure in failures}
            values = [None if index in failed else value for index, value in zip(indices, values)]
            kept = set(map(id, values))
            reset_infos = {index: info for index, info in reset_infos.items() if index not in failed}
            packed = [entry for entry in packed if id(entry[0]) in kept]
            return dump_reply(
                (values, reset_infos, failures, packed, exported if reply_if_possible(exported) else None, records)
            )


def _load(env_fns: Mapping[int, bytes], settings: bytes, set_up: Callable[[], object]) -> dict[int, EnvFn]:
    try:
        set_up()
        script_globals.apply(settings)
    except Exception as error:  # nobody waits for this reply, so fail when the environment is built
        return dict.fromkeys(env_fns, partial(_raise, error))
    return {index: _load_env_fn(each) for index, each in env_fns.items()}


def _raise(error: Exception) -> NoReturn:
    raise error


def _load_env_fn(pickled: bytes) -> EnvFn:
    try:
        return loads(pickled)
    except Exception:  # nobody waits for this reply, so fail again when the environment is built
        return lambda: loads(pickled)()


def _unpicklable(command: Command, reply: Reply, error: Exception) -> list[Failure]:
    """Find which environments, and which keys, kept a reply from being pickled."""
    failures = []
    for index, value in [*zip(command.indices, reply.values), *reply.reset_infos.items()]:
        if reply_if_possible(value):
            continue
        if isinstance(command, Invoke) or not isinstance(value, dict):
            problem = ContractError(
                f"answered with a {type(value).__name__} that cannot be pickled ({error}). "
                "Use env_method with a method that returns plain data.",
                TypeError,
            )
        else:
            problem = bad_info_value(next((key for key in value if not reply_if_possible(value[key])), None), error)
        failures.append(Failure(index, command.moment, problem))
    return failures or [Failure(command.indices[0], f"the pickling of what {command.moment} returned", error)]
