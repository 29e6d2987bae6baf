"""The normalization layer."""

import copy
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common import vec_env as sb3
from stable_baselines3.common.running_mean_std import RunningMeanStd

from vecenv._batches import copy_of, put
from vecenv._engine.snapshots import snapshot
from vecenv._errors import warn
from vecenv.wrappers import _normalizing, _statistics_files
from vecenv.wrappers._layer import Layer, chain
from vecenv.wrappers._nonfinite import mend
from vecenv.wrappers._replay_view import ReplayView, calling_algorithm, outer_layers


class VecNormalize(Layer, sb3.VecNormalize):
    """Normalizes observations and rewards by running statistics. The positional arguments are SB3's.

    :param on_nonfinite: what to do while training when an observation or reward is NaN or infinite.
        "raise" raises before the statistics change. "skip" warns, leaves that row out of the statistics,
        and passes on the mean (a reward of 0) in place of the bad value.
    """

    # Defaults for an instance that was unpickled, and so never ran __init__.
    on_nonfinite = "raise"
    _view: ReplayView | None = None

    def __init__(
        self,
        venv: sb3.VecEnv,
        training: bool = True,
        norm_obs: bool = True,
        norm_reward: bool = True,
        clip_obs: float = 10.0,
        clip_reward: float = 10.0,
        gamma: float = 0.99,
        epsilon: float = 1e-8,
        norm_obs_keys: list[str] | None = None,
        *,
        on_nonfinite: str = "raise",
    ) -> None:
        if on_nonfinite not in ("raise", "skip"):
            raise ValueError(f'on_nonfinite must be "raise" or "skip", not {on_nonfinite!r}.')
        space = venv.observation_space
        if isinstance(space, spaces.Dict):
            # SB3 rewrites the image entries of a Dict space in place, which would change the environment's own.
            venv.observation_space = copy.copy(space)
            venv.observation_space.spaces = copy.copy(space.spaces)
        try:
            sb3.VecNormalize.__init__(
                self, venv, training, norm_obs, norm_reward, clip_obs, clip_reward, gamma, epsilon, norm_obs_keys
            )
        finally:
            if isinstance(space, spaces.Dict):
                venv.observation_space = space
        self.on_nonfinite = on_nonfinite

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name not in _statistics_files.NOT_SAVED}
        return {**state, "reset_infos": [{} for _ in range(self.num_envs)]}

    def reset(self) -> Any:
        """Reset every environment, and the returns."""
        observations: Any = self.venv.reset()
        if self.training:
            observations, _ = self._learn(observations, None, ...)
        self.old_obs = observations
        self.returns = np.zeros(self.num_envs)
        if self._view:
            self._view.reset(observations)
        return self.normalize_obs(observations)

    def _transform(self, observations: Any, rewards: np.ndarray, dones: np.ndarray, infos: Any, rows: Any) -> Any:
        if self.training and len(dones):
            observations, rewards = self._learn(observations, rewards, rows)
        if rows is ...:
            self.old_obs, self.old_reward = observations, rewards
        else:
            self._keep_rows(observations, rewards, rows)
        if self._view:
            self._view.update(observations, dones, infos, rows)
        for position in np.asarray(dones).nonzero()[0].tolist():
            self.returns[position if rows is ... else rows[position]] = 0
            info = infos[position]
            if "terminal_observation" in info:
                info["terminal_observation"] = self.normalize_obs(info["terminal_observation"])
        return self.normalize_obs(observations), self.normalize_reward(rewards), dones, infos

    def _keep_rows(self, observations: Any, rewards: np.ndarray, rows: np.ndarray) -> None:
        if "old_obs" not in vars(self):
            raise RuntimeError("Call reset() before send() and recv().")
        self.old_obs = copy_of(self.old_obs)
        put(self.old_obs, rows, observations)
        known = len(self.old_reward) == self.num_envs
        self.old_reward = self.old_reward.copy() if known else np.zeros(self.num_envs, rewards.dtype)
        self.old_reward[rows] = rewards

    def _learn(self, observations: Any, rewards: Any, rows: Any) -> tuple[Any, Any]:
        """Update the statistics, all of them or none. Return the step with any non-finite values replaced."""
        updates = []
        for key, statistics in self._statistics().items():
            batch = observations if key is None else observations[key]
            moments = _normalizing.updated(statistics, batch)
            if moments is None:
                return self._learn_around_nonfinite(observations, rewards, rows)
            updates.append((statistics, batch, moments))
        if rewards is not None and not math.isfinite(sum(rewards.ravel().tolist())):
            return self._learn_around_nonfinite(observations, rewards, rows)
        for update in updates:
            _commit(*update)
        if rewards is None:
            pass
        elif rows is ...:
            self._update_reward(rewards)
        else:
            self.returns[rows] = self.returns[rows] * self.gamma + rewards
            self.ret_rms.update(self.returns[rows])
        return observations, rewards

    def _learn_around_nonfinite(self, observations: Any, rewards: Any, rows: Any) -> tuple[Any, Any]:
        observations, rewards = copy_of(observations), None if rewards is None else rewards.copy()
        suspects = [
            ("an observation", observations, part.mean)
            if key is None
            else (f"observation[{key!r}]", observations[key], part.mean)
            for key, part in self._statistics().items()
        ]
        if rewards is not None:
            suspects.append(("a reward", rewards, 0.0))
        good = mend(suspects, np.arange(self.num_envs)[rows], skip=self.on_nonfinite == "skip")
        if good.any():
            for key, statistics in self._statistics().items():
                statistics.update((observations if key is None else observations[key])[good])
        if rewards is not None:
            self.returns[rows] = self.returns[rows] * self.gamma + rewards
            if good.any():
                self.ret_rms.update(self.returns[rows][good])
        return observations, rewards

    def _statistics(self) -> dict[Any, Any]:
        """The observation statistics in use, by key; the key is None for a plain array."""
        if not self.norm_obs:
            return {}
        return self.obs_rms if isinstance(self.obs_rms, dict) else {None: self.obs_rms}

    def _update_reward(self, reward: np.ndarray) -> None:
        self.returns = self.returns * self.gamma + reward
        _commit(self.ret_rms, self.returns, _normalizing.updated(self.ret_rms, self.returns))

    def normalize_obs(self, obs: Any) -> Any:
        """Return `obs`, of any batch shape, normalized by the current statistics. Neither is changed."""
        if self.norm_obs and type(obs) is np.ndarray:
            return self._normalize_part(obs, self.obs_rms, None)
        return self._each_part(obs, self._normalize_part)

    def unnormalize_obs(self, obs: Any) -> Any:
        """The inverse of `normalize_obs`, clipping aside."""
        if self._view and self._view.terminals and calling_algorithm(self):
            # A stack's older frames were normalized by older statistics, so only the raw record is right.
            return self._view.terminals.pop(0)
        return self._each_part(obs, self._unnormalize_part)

    def _each_part(self, obs: Any, function: Callable[[Any, Any, Any], np.ndarray]) -> Any:
        if not self.norm_obs:
            return snapshot(obs)
        if not isinstance(self.obs_rms, dict):
            return function(obs, self.obs_rms, None)
        result, keys = copy.copy(obs), self.norm_obs_keys or ()
        for key, value in obs.items():
            result[key] = function(value, self.obs_rms[key], key) if key in keys else snapshot(value)
        return result

    def _normalize_part(self, array: Any, statistics: Any, key: Any) -> np.ndarray:
        if self._view and self._view.is_stacked(array, statistics, key):
            return self._view.normalize(array, statistics, key, self.epsilon, self.clip_obs)
        if type(self)._normalize_obs is not sb3.VecNormalize._normalize_obs:  # a subclass has its own formula
            return self._normalize_obs(array, statistics).astype(np.float32)
        return _normalizing.standardize(array, statistics.mean, statistics.var, self.epsilon, self.clip_obs)

    def _unnormalize_part(self, array: Any, statistics: Any, key: Any) -> np.ndarray:
        if self._view and self._view.is_stacked(array, statistics, key):
            return self._view.unnormalize(array, statistics, key, self.epsilon)
        return self._unnormalize_obs(array, statistics)

    def normalize_reward(self, reward: np.ndarray) -> np.ndarray:
        """Return `reward` scaled by the current statistics. Neither is changed."""
        if self.norm_reward:
            return _normalizing.rescale(reward, self.ret_rms.var, self.epsilon, self.clip_reward)
        return reward.astype(np.float32)

    def get_original_obs(self) -> Any:
        """Return the latest raw observations. An off-policy algorithm gets them as its policy's shape has them."""
        if algorithm := calling_algorithm(self):
            self._follow(algorithm.env)
            if self._view:
                return copy_of(self._view.latest)
        return snapshot(self.old_obs)

    def _follow(self, venv: sb3.VecEnv | None) -> None:
        """Keep raw observations in the shape that `venv`, an outer layer, has."""
        layers = outer_layers(self, venv)
        if layers != (self._view.layers if self._view else []):
            self._view = ReplayView(self, layers) if layers else None

    def save(self, save_path: str | os.PathLike[str]) -> None:
        """Write a file that SB3 opens too. If that fails, a file already there is left as it was."""
        _statistics_files.write_pickle(Path(save_path), self._as_stock() if type(self) is VecNormalize else self)

    def _as_stock(self) -> sb3.VecNormalize:
        return _statistics_files.stock_normalizer(self.__getstate__())

    @staticmethod
    def load(load_path: str | os.PathLike[str], venv: sb3.VecEnv) -> "VecNormalize":
        """Wrap `venv` in the saved layer. No code in the file is run."""
        kind, state = _statistics_files.read_normalizer(Path(load_path))
        if state.get("norm_obs") and is_normalized(venv):
            warn(
                f"{load_path} is being loaded around an environment that is already normalized, so observations "
                "will be normalized twice. Pass the environment without its VecNormalize."
            )
        return attach(state, venv, load_path, VecNormalize if kind is sb3.VecNormalize else kind)

    def save_running_average(self, path: str | os.PathLike[str]) -> None:
        """Write `obs_rms.pkl` and `ret_rms.pkl` into the folder `path`, as Stable Baselines 2 did."""
        Path(path).mkdir(parents=True, exist_ok=True)
        for name in ("obs_rms", "ret_rms"):
            if name in vars(self):
                _statistics_files.write_pickle(Path(path, f"{name}.pkl"), vars(self)[name])

    def load_running_average(self, path: str | os.PathLike[str]) -> None:
        """Take the statistics from the folder `path`, leaving the settings as they are."""
        loaded = {"ret_rms": _statistics_files.read_running_average(Path(path, "ret_rms.pkl"))}
        if "obs_rms" in vars(self):
            loaded["obs_rms"] = _statistics_files.read_running_average(Path(path, "obs_rms.pkl"))
            _statistics_files.check_fit(loaded["obs_rms"], self.observation_space, Path(path, "obs_rms.pkl"))
        vars(self).update(loaded)


def _commit(statistics: RunningMeanStd, batch: np.ndarray, moments: tuple[Any, Any, Any] | None) -> None:
    if moments and type(statistics) is RunningMeanStd:
        statistics.mean, statistics.var, statistics.count = moments
    else:  # statistics of another class keep their own books
        statistics.update(batch)


def is_normalized(venv: sb3.VecEnv) -> bool:
    """Whether a layer of `venv` normalizes observations."""
    return any(isinstance(layer, sb3.VecNormalize) and layer.norm_obs for layer in chain(venv))


def attach(state: dict[str, Any], venv: sb3.VecEnv, source: Any, kind: type = VecNormalize) -> VecNormalize:
    """Wrap `venv` in a normalizer whose settings and statistics are `state`, read from `source`."""
    if state["norm_obs"]:
        _statistics_files.check_fit(state["obs_rms"], venv.observation_space, source)
    # A fresh layer supplies what belongs to this venv, and whatever an old file lacks.
    fresh = VecNormalize(
        venv, norm_obs=state["norm_obs"], clip_obs=state["clip_obs"], norm_obs_keys=state["norm_obs_keys"]
    )
    own = (
        "num_envs",
        "observation_space",
        "obs_spaces",
        "action_space",
        "render_mode",
        "metadata",
        "_seeds",
        "_options",
    )
    normalizer: Any = kind.__new__(kind)  # type: ignore[call-overload]
    normalizer.__setstate__({**fresh.__getstate__(), **state, **{k: v for k, v in vars(fresh).items() if k in own}})
    normalizer.set_venv(venv)
    return normalizer


def normalize_reward_fn(
    reward_fn: Callable[[Any, Any, Any, Any], np.ndarray], vec_normalize: sb3.VecNormalize, norm_reward: bool = True
) -> Callable[[Any, Any, Any, Any], np.ndarray]:
    """Wrap a learned `reward_fn(obs, acts, next_obs, dones)` so that it takes raw observations.

    :param norm_reward: also pass its result through `vec_normalize.normalize_reward`.
    """

    def on_raw_observations(obs: Any, acts: Any, next_obs: Any, dones: Any) -> np.ndarray:
        rewards = reward_fn(vec_normalize.normalize_obs(obs), acts, vec_normalize.normalize_obs(next_obs), dones)
        return vec_normalize.normalize_reward(np.asarray(rewards)) if norm_reward else rewards

    return on_raw_observations
