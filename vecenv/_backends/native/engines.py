"""What differs between the engines: how they are seeded, stepped and reset, and how their infos are laid out."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces, vector
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import concatenate, create_empty_array
from gymnasium.wrappers.vector import RecordEpisodeStatistics

from vecenv._backends.gymnasium_vector_env import GymnasiumVectorEnv
from vecenv._code.modules import is_instance
from vecenv._data.batches import copy_of, put, take
from vecenv._data.types import Actions, EnvIds, Info, Observations

_RUNNING_TOTALS = ("episode_returns", "episode_lengths", "episode_start_times")
_STATELESS = (
    vector.VectorWrapper,
    vector.VectorObservationWrapper,
    vector.VectorActionWrapper,
    vector.VectorRewardWrapper,
)


class EngineStep(NamedTuple):
    """A step in SB3's terms. An environment that ended has been reset, and its info has `terminal_observation`."""

    observations: Observations
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    infos: list[Info]
    #: By row.
    reset_infos: dict[int, Info]
    #: What the logs count: the rewards before any clipping, and the ends of whole games.
    scores: np.ndarray
    finished: np.ndarray


def split_infos(infos: dict[str, Any], n_rows: int) -> list[Info]:
    """Turn Gymnasium's dict of columns, with a mask `_key` beside each, into a dict for each environment."""
    rows: list[Info] = [{} for _ in range(n_rows)]
    for key, column in infos.items():
        if isinstance(key, str) and key[:1] == "_" and key[1:] in infos:
            continue
        if isinstance(column, dict):
            column = split_infos(column, n_rows)
        elif type(column) is np.ndarray and column.ndim == 1:
            column = column.tolist()
        elif not (isinstance(column, np.ndarray | list | tuple) and np.shape(column)[:1] == (n_rows,)):
            column = [column] * n_rows
        if (mask := infos.get(f"_{key}")) is None:
            for row, value in zip(rows, column):
                row[key] = value
        else:
            for position in np.flatnonzero(mask):
                rows[position][key] = column[position]
    return rows


class Engine:
    """Any `gymnasium.vector.VectorEnv` that resets in the same step, or can reset some environments alone."""

    #: Whether `send` may be given some of the environments.
    steps_some = False
    #: For each environment, whether a wrapper of its own reports its episodes. Empty if that cannot be.
    monitored: Sequence[bool] = ()
    #: And whether it is a game of which only single lives and clipped rewards can be seen, which are no episodes.
    shows_only_lives: Sequence[bool] = ()

    def __init__(self, envs: Any) -> None:
        self.envs = envs
        self.observation_space: spaces.Space = envs.single_observation_space
        self.action_space: spaces.Space = envs.single_action_space
        # The attribute first: several of these classes share one `metadata` between their instances.
        mode = getattr(envs.unwrapped, "autoreset_mode", None) or envs.metadata.get("autoreset_mode")
        self.mode = AutoresetMode(mode or AutoresetMode.NEXT_STEP)
        if self.mode is AutoresetMode.NEXT_STEP:
            self._check_partial_reset()
        base = envs.unwrapped
        if isinstance(base, vector.SyncVectorEnv | vector.AsyncVectorEnv):
            has = partial(base.call, "has_wrapper_attr")
            self.monitored = [any(pair) for pair in zip(has("get_episode_rewards"), has("return_queue"))]
            self.shows_only_lives = [lives and not seen for lives, seen in zip(has("was_real_done"), self.monitored)]

    def _reset_some(self, ended: np.ndarray) -> tuple[Observations, dict[str, Any]]:
        """Gymnasium's `RecordEpisodeStatistics` would forget the episodes of the others too."""
        recorders = [each for each in wrappers_of(self.envs) if isinstance(each, RecordEpisodeStatistics)]
        kept = [(each, name, getattr(each, name).copy()) for each in recorders for name in _RUNNING_TOTALS]
        result = self.envs.reset(options={"reset_mask": ended.copy()})
        for wrapper, name, totals in kept:
            getattr(wrapper, name)[~ended] = totals[~ended]
        return result

    def length_of(self, n_steps: int, info: Info) -> int:
        """Return the length that SB3's `Monitor` would give an episode, which ended with `info` after `n_steps`."""
        return n_steps

    def _check_partial_reset(self) -> None:
        envs = self.envs.unwrapped
        for kind in map(type, wrappers_of(self.envs)):
            if not all(any(getattr(kind, n) is getattr(base, n) for base in _STATELESS) for n in ("step", "reset")):
                raise ValueError(
                    f"{kind.__name__} expects environments to reset one step late, which would give SB3 a "
                    "transition that never happened. Leave it out: NativeVecEnv records episodes, and VecNormalize "
                    "normalizes. Or create the environments with autoreset_mode=AutoresetMode.SAME_STEP."
                )
        if not (isinstance(envs, vector.SyncVectorEnv | vector.AsyncVectorEnv | GymnasiumVectorEnv) or is_ale(envs)):
            raise ValueError(
                f"{type(envs).__name__} resets one step late and is not known to reset some environments alone, so "
                "SB3 would get a transition that never happened. Give it the autoreset mode SAME_STEP or DISABLED, or "
                'use gym.make_vec(..., vectorization_mode="sync") or vecenv.make_vec_env.'
            )

    def reset(self, seeds: Sequence[int | None], options: dict[str, Any] | None) -> tuple[Observations, list[Info]]:
        takes_list = isinstance(self.envs.unwrapped, vector.SyncVectorEnv | vector.AsyncVectorEnv | GymnasiumVectorEnv)
        first = None if seeds[0] is None else int(seeds[0]) % 2**30
        observations, infos = self.envs.reset(seed=list(seeds) if takes_list else first, options=options)
        return copy_of(observations), split_infos(infos, len(seeds))

    def send(self, actions: Actions, env_ids: EnvIds | None) -> None:
        if self.action_space.shape is None:
            batch: Any = create_empty_array(self.action_space, len(actions))
            actions = concatenate(self.action_space, list(actions), batch)
        self._actions = actions
        if type(self.envs) is vector.AsyncVectorEnv:
            self.envs.step_async(actions)

    def _result(self) -> tuple[Any, ...]:
        result = self.envs.step_wait() if type(self.envs) is vector.AsyncVectorEnv else self.envs.step(self._actions)
        return copy_of(result[0]), *result[1:]

    def recv(self) -> EngineStep:
        observations, rewards, terminated, truncated, columns = self._result()
        ended, reset_infos = terminated | truncated, {}
        finals, final_infos = columns.pop("final_obs", None), columns.pop("final_info", None)
        columns.pop("_final_obs", None), columns.pop("_final_info", None)
        infos = split_infos(columns, len(ended))
        if rows := ended.nonzero()[0].tolist():
            if self.mode is not AutoresetMode.SAME_STEP:
                finals = {row: copy_of(take(observations, row)) for row in rows}
                first, columns = self._reset_some(ended)
                put(observations, ended, take(first, ended))
                after = split_infos(columns, len(ended))
            elif finals is None:
                raise ValueError(f"{type(self.envs).__name__} reset environment {rows[0]} without info['final_obs'].")
            else:
                after = list(infos)
                before = [dict(info) for info in infos] if final_infos is None else split_infos(final_infos, len(ended))
                infos = [old if done else new for old, new, done in zip(before, infos, ended)]
            for row in rows:
                infos[row]["terminal_observation"], reset_infos[row] = copy_of(finals[row]), after[row]
        return EngineStep(observations, rewards, terminated, truncated, infos, reset_infos, rewards, ended)


class AleEngine(Engine):
    """ALE's `AtariVectorEnv`, whose threads step while the caller computes."""

    def send(self, actions: Actions, env_ids: EnvIds | None) -> None:
        self.envs.send(np.asarray(actions, self.action_space.dtype))

    def _result(self) -> tuple[Any, ...]:
        return self.envs.recv()


class PoolEngine(Engine):
    """An EnvPool pool. Its seed and its batch size are fixed when it is made, so a change makes it again."""

    steps_some = True

    def __init__(self, envs: Any) -> None:
        self.envs, self.action_space = envs, envs.action_space
        self.observation_space = _with_true_bounds(envs.observation_space)
        if envs.config["max_num_players"] != 1:
            raise ValueError("This EnvPool pool has several players in an environment, and SB3 trains only one.")
        # A pool with a smaller batch waits for ever when fewer environments than that are being reset.
        if envs.config["batch_size"] != envs.config["num_envs"]:
            self._remake(batch_size=envs.config["num_envs"])

    def _remake(self, **changes: object) -> None:
        old, spec_class = self.envs, type(self.envs.spec)
        self.envs = type(old)(spec_class(spec_class.gen_config(**{**old.config, **changes})))
        vars(self.envs).update({name: value for name, value in vars(old).items() if name.startswith("_render")})

    def reset(self, seeds: Sequence[int | None], options: dict[str, Any] | None) -> tuple[Observations, list[Info]]:
        if options:
            raise ValueError("EnvPool takes no reset options. Give its settings to envpool.make instead.")
        if seeds[0] is not None:
            self._remake(seed=int(seeds[0]) % 2**30, env_seed=[])
        observations, infos = self.envs.reset()
        return observations, self._split(infos)

    def _split(self, columns: dict[str, Any]) -> list[Info]:
        n_rows = len(columns.pop("env_id"))
        del columns["players"]
        return split_infos(columns, n_rows)

    def send(self, actions: Actions, env_ids: EnvIds | None) -> None:
        self._actions = np.asarray(actions)
        self.envs.send(self._actions, env_ids)

    def recv(self) -> EngineStep:
        observations, rewards, terminated, truncated, columns = self.envs.recv()
        env_ids, ended, reset_infos = columns["env_id"], terminated | truncated, {}
        # In Atari games, these two are the reward before clipping, and the end of the last life.
        is_game = "lives" in columns and "terminated" in columns
        scores, finished = (columns["reward"], (columns["terminated"] > 0) | truncated) if is_game else (rewards, ended)
        infos = self._split(columns)
        if rows := ended.nonzero()[0].tolist():
            for row in rows:
                infos[row]["terminal_observation"] = copy_of(take(observations, row))
            # A step of those alone resets them. `reset` would also restart a game that has only lost a life.
            first, *_, columns = self.envs.step(self._actions[ended], env_ids[ended])
            put(observations, ended, first)
            reset_infos = dict(zip(rows, self._split(columns)))
        return EngineStep(observations, rewards, terminated, truncated, infos, reset_infos, scores, finished)


def _with_true_bounds(space: spaces.Space) -> spaces.Space:
    """EnvPool gives an unbounded float the smallest positive number as its lower bound."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, _with_true_bounds(part)) for key, part in space.spaces.items()])
    if isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating):
        limits = np.finfo(space.dtype)
        if np.all(space.low == limits.tiny) and np.all(space.high == limits.max):
            return spaces.Box(-np.inf, np.inf, space.shape, space.dtype)
    return space


def wrappers_of(envs: Any) -> list[Any]:
    """Those around a Gymnasium vector environment, outermost first."""
    return [envs, *wrappers_of(envs.env)] if isinstance(envs, vector.VectorWrapper) else []


def is_ale(envs: object) -> bool:
    return is_instance(envs, "ale_py.vector_env.AtariVectorEnv")


def is_pool(envs: object) -> bool:
    return is_instance(envs, "envpool.python.envpool.EnvPoolMixin")


def engine_for(envs: Any) -> Engine:
    if not isinstance(envs, vector.VectorEnv):
        remedy = 'Make it with env_type="gymnasium".' if is_pool(envs) else "For single ones, use make_vec_env."
        raise TypeError(f"NativeVecEnv takes a gymnasium.vector.VectorEnv, not a {type(envs).__name__}. {remedy}")
    if is_ale(base := envs.unwrapped) and vars(base)["batch_size"] != base.num_envs:
        raise ValueError("This AtariVectorEnv cannot step all of its environments at once. Make it without batch_size.")
    if is_pool(envs):
        return PoolEngine(envs)
    return AleEngine(envs) if is_ale(envs) else Engine(envs)
