"""Saves one environment with its wrappers, and brings it back. These functions run beside the environment."""

import copy
import hashlib
import os
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import gymnasium as gym

from vecenv._engine.description import MADE_BY, MADE_WITH, members_of
from vecenv._engine.isolation import run_isolated
from vecenv._engine.keeping import contents, logs
from vecenv._engine.keeping.journal import Journal, journal_of
from vecenv._engine.keeping.keeper import Difference, Keeper, Owner, Saved
from vecenv._engine.keeping.pickles import print_of
from vecenv._engine.seeding import seed_global_generators
from vecenv._platform import LINUX

_KEEPER, _NO_PREVIEW = "_vecenv_keeper", "_vecenv_no_preview"
_NOT_STATE = {_KEEPER, _NO_PREVIEW, MADE_BY, MADE_WITH, "env", "step", "reset", "spec", "_cached_spec", "_saved_kwargs"}
_NOT_STATE |= {"_ezpickle_args", "_ezpickle_kwargs", "metadata", "render_mode", "mujoco_renderer"}
_OF_A_MONITOR = {"t_start", "results_writer"}
#: These keep all of their state in attributes, and those of the next line in native code too.
TRANSPARENT = ("gymnasium.envs.classic_control.", "gymnasium.envs.toy_text.", "gymnasium.envs.mujoco.")
_NATIVE = ("gymnasium.envs.box2d.", "ale_py.")


class Outcome(NamedTuple):
    exact: bool
    #: Whether it is back as far as its attributes go, and nothing could tell whether it has other state.
    unconfirmed: bool
    #: Whether the episode was repeated, which may have changed objects that others share.
    replayed: bool
    #: What found no place to go back to.
    homeless: list[str]


def _gives_its_state(member: gym.Env) -> bool:
    return hasattr(type(member), "clone_state") and hasattr(type(member), "restore_state")


def _hides_nothing(env: gym.Env) -> bool:
    """Whether saving the attributes, and the state that the environment offers, is known to be enough."""
    members = members_of(env)
    return any(map(_gives_its_state, members)) or type(members[-1]).__module__.startswith(TRANSPARENT)


def start(env: gym.Env, live: Mapping[str, object], run: str) -> None:
    """Note how the script has built `env` for the run with that name, and keep its episodes from the next reset on."""
    owners: dict[str, Owner] = {}
    for member in members_of(env):
        name = type(member).__name__
        while name in owners:
            name += "'"
        owners[name] = Owner(member, _NOT_STATE | _OF_A_MONITOR if vars(member).keys() >= _OF_A_MONITOR else _NOT_STATE)
    earlier_run, earlier, files = vars(env).get(_KEEPER, (None, None, None))
    keeper = Keeper(owners, live, earlier if earlier_run == run else None)
    vars(env)[_KEEPER] = run, keeper, files if earlier_run == run else _files(keeper)
    if not (_hides_nothing(env) or journal_of(env)):
        Journal(env, keeper)


def stop(env: gym.Env) -> None:
    if journal := journal_of(env):
        journal.stop()


def is_kept(env: gym.Env) -> bool:
    return _KEEPER in vars(env)


def keeper_of(env: gym.Env) -> Keeper:
    return vars(env)[_KEEPER][1]


@cache
def _digest_of_file(path: str, size: int, modified: int) -> bytes:
    """Of its size and its first 64 MB."""
    with open(path, "rb") as file:
        return hashlib.sha256(b"%d " % size + file.read(2**26)).digest()


def _files(keeper: Keeper) -> dict[str, bytes]:
    """A digest of each file that an attribute names, from which the environment may read its data as it goes."""
    found = {}
    for name, (member, skipped) in keeper.owners.items():
        for attribute, value in vars(member).items():
            if isinstance(value, str | os.PathLike) and attribute not in skipped and os.path.isfile(value):
                with suppress(OSError):
                    status = os.stat(value)
                    found[f"{name}.{attribute}"] = _digest_of_file(
                        os.path.abspath(value), status.st_size, status.st_mtime_ns
                    )
    return found


def save(env: gym.Env, shared: Mapping[int, int] | None) -> tuple[Saved, list[str]]:
    """Return the state, and the names of what is not in it.

    :param shared: as for `Keeper.save`, or None in a worker, whose global generators are then saved too.
    """
    _, keeper, files = vars(env)[_KEEPER]
    extras = journal.entries() if (journal := journal_of(env)) else {}
    covered = set()
    for name, (member, _) in keeper.owners.items():
        if _gives_its_state(member):
            state = member.clone_state(include_rng=True) if "ale" in vars(member) else member.clone_state()
            if print_of(state, keeper.name_of) is None:
                raise TypeError(f"{name}.clone_state() returned something that cannot be pickled. Return plain data.")
            extras["state", name] = state
        if _gives_its_state(member) or type(member).__module__.startswith(TRANSPARENT + _NATIVE):
            covered.add(name)  # what it cannot pickle is its window, or comes back in another way
    saved, lost = keeper.save(extras, shared or {})
    saved["files"] = dict(files.items() & _files(keeper).items())
    saved["generators"] = contents.global_generators() if shared is None else None
    saved["preview"], saved["whole"] = _preview(env), not lost
    saved["started"] = bool(extras)
    return saved, [name for name, owner in lost.items() if owner not in covered]


def differences(env: gym.Env, saved: Saved) -> list[Difference]:
    _, keeper, files = vars(env)[_KEEPER]
    changed = [name for name, digest in saved["files"].items() if files.get(name, digest) != digest]
    return keeper.differences(saved) + [
        Difference(f"the file in {name}", (), (), False, True, False, False) for name in changed
    ]


def restore(env: gym.Env, saved: Saved, shared: list[Any], may_replay: bool, is_training: bool) -> Outcome:
    """Put the attributes back, and if that is not enough and `may_replay`, repeat the episode.

    :param is_training: False for an environment that may not have been reset yet, such as one for evaluation.
    """

    def put_back() -> list[str]:
        extras, homeless = keeper.restore(saved, shared)
        for name, (member, _) in keeper.owners.items():
            if ("state", name) in extras:
                member.restore_state(extras["state", name])
        if journal:
            journal.go_on_with(extras)
        return homeless

    keeper, journal = keeper_of(env), journal_of(env)
    homeless = put_back()
    if not (journal and may_replay and (saved["started"] or is_training)):
        return Outcome(True, False, False, homeless)
    expected = saved["preview"]
    found = expected and _preview(env)
    if found and found == expected:
        return Outcome(True, False, False, homeless)
    exact = journal.replay()
    put_back()
    exact = exact and (not found or _preview(env) == expected)
    unconfirmed = not exact and not found and saved["whole"]
    return Outcome(exact or unconfirmed, unconfirmed, True, homeless)


def restore_generators(env: gym.Env, saved: Saved) -> None:
    if saved["generators"]:
        contents.set_global_generators(saved["generators"])


def _preview(env: gym.Env) -> object:
    """A digest of what the next steps and a reset would give, from a forked copy. None if that cannot be had.

    If it is the same after the attributes are put back, then the environment keeps nothing elsewhere.
    """

    def play() -> object:
        stop(env)
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(1)  # its threads are not in the copy
        seed_global_generators(0)
        (space := copy.deepcopy(env.action_space)).seed(0)
        results, ended = [], False
        for number in range(5):
            if ended or number == 3:
                results.append(_flat(env.reset()[0]))
                ended = False
            else:
                *result, terminated, truncated, _ = env.step(space.sample())
                results.append(_flat(result))
                ended = terminated or truncated
        return hashlib.sha256(_flat(results)).digest()

    if not LINUX or _hides_nothing(env) or env.render_mode == "human" or _NO_PREVIEW in vars(env):
        return None
    start = time.monotonic()
    if (digest := run_isolated(play, seconds=2)) is None and time.monotonic() - start > 1:
        vars(env)[_NO_PREVIEW] = True  # or each save would wait for it
    return digest


def _flat(value: Any) -> bytes:
    """Bytes that, unlike a pickle's, do not depend on which parts are the same object."""
    if isinstance(value, dict | list | tuple):
        return b"|".join(map(_flat, value.values() if isinstance(value, dict) else value))
    return value.tobytes() if hasattr(value, "tobytes") else repr(value).encode()


def read_logs(env: gym.Env) -> logs.Logs:
    return logs.read(logs.monitor_parts("Monitor", members_of(env)))


def restore_logs(env: gym.Env, saved: logs.Logs) -> None:
    logs.restore(logs.monitor_parts("Monitor", members_of(env)), saved)
