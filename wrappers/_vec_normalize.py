"""The normalization layer."""

import copy
import inspect
import math
from collections.abc import Callable
from typing import Any, ClassVar, Literal, SupportsIndex, cast

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from vecenv import _stock as sb3
from vecenv._backends.chain import chain
from vecenv._backends.native.vec_env import as_vec_env
from vecenv._choices import PROGRAM
from vecenv._data.batches import by_key, copy_of, put
from vecenv._data.types import Actions, EnvIds, EnvSelection, Info, Key, Observations, PathLike, StepBatch
from vecenv._engine.snapshots import snapshot
from vecenv._files.reading import BadFileError, as_path
from vecenv._files.renamed import Unpickler
from vecenv._gate.releases import is_released
from vecenv.wrappers._kinds import KINDS, Kind
from vecenv.wrappers._layer import Layer, all_envs
from vecenv.wrappers._nonfinite import replace_nonfinite
from vecenv.wrappers._replay_view import ReplayView, view_from
from vecenv.wrappers._statistics import files
from vecenv.wrappers._transforms import moments
from vecenv.wrappers._transforms.flatten import ADVICE, Flatten
from vecenv.wrappers._transforms.normalize import Normalize, with_float_parts
from vecenv.wrappers._transforms.stack import space_parts

RewardFn = Callable[[Observations, Actions, Observations, np.ndarray], np.ndarray]
_FLOAT32 = np.dtype(np.float32)
#: If one of these is replaced on an instance, each step must call it.
_STEP_METHODS = frozenset({"transform_step", "normalize_obs", "normalize_reward", "_update_reward"})


class VecNormalize(Layer, sb3.VecNormalize):
    """Normalizes observations and rewards by running statistics. The positional arguments are SB3's.

    The discrete parts of a `Dict` are left as they are. A `Box` of whole numbers becomes one of float32.

    :param on_nonfinite: what to do while training when an observation or reward is NaN or infinite.
        "raise" raises before the statistics change. "skip" warns, leaves that row out of the statistics,
        and passes on the mean (a reward of 0) in place of the bad value.
    """

    _SAVED_AS: ClassVar[dict[str, str | None]] = {"_view_state": "replay_view", "_view": None}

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
        on_nonfinite: Literal["raise", "skip"] = "raise",
    ) -> None:
        if on_nonfinite not in ("raise", "skip"):
            raise ValueError(f'on_nonfinite must be "raise" or "skip", not {on_nonfinite!r}.')
        venv = as_vec_env(venv)
        space = venv.observation_space
        if norm_obs and norm_obs_keys is None:
            norm_obs, norm_obs_keys = _what_to_normalize(venv)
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
        self.observation_space = with_float_parts(
            self.observation_space, files.observation_statistics(vars(self)), clip_obs
        )
        self.on_nonfinite = on_nonfinite

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        if PROGRAM.installed and type(self) is VecNormalize:  # the program takes it for SB3's, and may pickle it so
            return files.NewNormalizer(VecNormalize), (), self.__getstate__()
        return super().__reduce_ex__(protocol)

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name not in files.NOT_SAVED}
        return {**state, "reset_infos": [{} for _ in range(self.num_envs)]}

    @property
    def _view_state(self) -> tuple[Any, ...] | None:
        return self._view.get_state() if self._view else None

    @_view_state.setter
    def _view_state(self, state: tuple[Any, ...] | None) -> None:
        if self._view and state:
            self._view.set_state(state)

    def reset(self) -> Observations:
        """Reset every environment and the returns, and return the first observations, normalized."""
        observations: Observations = self.venv.reset()
        if self.training:
            observations, _ = self._update_statistics(observations, None, ...)
        self.old_obs = observations
        self.returns = np.zeros(self.num_envs)
        normalized = self.normalize_obs(observations)
        if self._view:
            self._view.follow((observations, {}), (normalized, {}), range(self.num_envs), ...)
        return normalized

    def transform_step(self, step: StepBatch, env_ids: EnvIds) -> StepBatch:
        """Update the statistics if training, and return the step normalized."""
        observations, rewards, dones, infos = step
        rows = ... if env_ids is all_envs(self.num_envs) else env_ids
        if self.training and len(dones):
            observations, rewards = self._update_statistics(observations, rewards, rows)
        if rows is ...:
            self.old_obs, self.old_reward = observations, rewards
        else:
            self._keep_rows(observations, rewards, env_ids)
        normalized, rewards = self.normalize_obs(observations), self.normalize_reward(rewards)
        starts, raw_terminals, terminals = np.asarray(dones).nonzero()[0].tolist(), {}, {}
        for row in starts:
            self.returns[env_ids[row]] = 0
            if "terminal_observation" in infos[row]:
                raw_terminals[row] = last = infos[row]["terminal_observation"]
                terminals[row] = infos[row]["terminal_observation"] = self.normalize_obs(last)
        if self._view:
            self._view.follow((observations, raw_terminals), (normalized, terminals), starts, rows)
        return StepBatch(normalized, rewards, dones, infos)

    def _usual_step(
        self, observations: Observations, rewards: np.ndarray, dones: np.ndarray, infos: list[Info]
    ) -> VecEnvStepReturn | None:
        kernel, state = moments.kernel, vars(self)
        usual = kernel and type(self) is VecNormalize and self.training and self.norm_obs and self.norm_reward
        if not usual or self._view or not _STEP_METHODS.isdisjoint(state):
            return None
        seen, returns = self.obs_rms, self.ret_rms
        if not (
            type(seen) is type(returns) is RunningMeanStd
            and type(observations) is np.ndarray
            and is_released(RunningMeanStd)
        ):
            return None
        shape, n_envs = observations.shape, self.num_envs
        mean, var, normalized = np.empty(shape[1:]), np.empty(shape[1:]), np.empty(shape, _FLOAT32)
        sums, scaled = np.empty(n_envs), np.empty(n_envs, _FLOAT32)
        found = kernel.normalize_step(
            observations, seen.mean, seen.var, mean, var, normalized, rewards, self.returns, dones, sums, scaled,
            seen.count, returns.mean, returns.var, returns.count, self.gamma, self.epsilon, self.clip_obs,
            self.clip_reward,
        )  # fmt: skip
        if found is None:
            return None
        seen.mean, seen.var, seen.count = mean, var, seen.count + n_envs
        returns.mean, returns.var, returns.count = np.float64(found[0]), np.float64(found[1]), returns.count + n_envs
        self.old_obs, self.old_reward, self.returns = observations, rewards, sums
        for row in found[2]:
            if "terminal_observation" in infos[row]:
                infos[row]["terminal_observation"] = self.normalize_obs(infos[row]["terminal_observation"])
        return normalized, scaled, dones, infos

    def _keep_rows(self, observations: Observations, rewards: np.ndarray, env_ids: EnvIds) -> None:
        if "old_obs" not in vars(self):
            raise RuntimeError("Call reset() before send() and recv().")
        self.old_obs = copy_of(self.old_obs)
        put(self.old_obs, env_ids, observations)
        known = len(self.old_reward) == self.num_envs
        self.old_reward = self.old_reward.copy() if known else np.zeros(self.num_envs, rewards.dtype)
        self.old_reward[env_ids] = rewards

    def _update_statistics(
        self, observations: Observations, rewards: Any, rows: EnvSelection
    ) -> tuple[Observations, Any]:
        """Update all of them or none. Return the step with any non-finite values replaced. A reset has no rewards."""
        updates = []
        for key, statistics in files.observation_statistics(vars(self)).items():
            batch = observations if key is None else observations[key]
            if (updated := moments.updated(statistics, batch)) is None:
                return self._update_around_nonfinite(observations, rewards, rows)
            updates.append((statistics, batch, updated))
        if rewards is not None and not math.isfinite(sum(rewards.ravel().tolist())):
            return self._update_around_nonfinite(observations, rewards, rows)
        for update in updates:
            _commit(*update)
        if rewards is not None:
            if rows is ...:
                self._update_reward(rewards)
            else:
                self._update_some_returns(rewards, rows, self.ret_rms)
        return observations, rewards

    def _update_around_nonfinite(
        self, observations: Observations, rewards: np.ndarray, rows: EnvSelection
    ) -> tuple[Observations, Any]:
        observations, rewards = copy_of(observations), None if rewards is None else rewards.copy()
        parts, statistics, env_ids = (
            by_key(observations),
            files.observation_statistics(vars(self)),
            all_envs(self.num_envs)[rows],
        )
        suspects: list[Any] = [
            ("an observation" if key is None else f"observation[{key!r}]", parts[key], part.mean)
            for key, part in statistics.items()
        ]
        if rewards is not None:
            suspects.append(("a reward", rewards, 0.0))
        good = replace_nonfinite(suspects, env_ids, skip=self.on_nonfinite == "skip")
        for key, part in statistics.items() if good.any() else ():
            part.update(parts[key][good])
        for chosen, into in ((good, self.ret_rms), (~good, copy.deepcopy(self.ret_rms))):
            if rewards is not None and chosen.any():
                self._update_some_returns(rewards[chosen], env_ids[chosen], into)
        return observations, rewards

    def _update_some_returns(self, rewards: np.ndarray, env_ids: EnvIds, statistics: RunningMeanStd) -> None:
        """Run `_update_reward`, which a subclass may override, as if there were only those environments."""
        whole = self.returns, self.ret_rms
        self.returns, self.ret_rms = self.returns[env_ids], statistics
        try:
            self._update_reward(rewards)
            whole[0][env_ids] = self.returns
        finally:
            self.returns, self.ret_rms = whole[0], self.ret_rms if statistics is whole[1] else whole[1]

    def _update_reward(self, reward: np.ndarray) -> None:
        self.returns = self.returns * self.gamma + reward
        _commit(self.ret_rms, self.returns, moments.updated(self.ret_rms, self.returns))

    def normalize_obs(self, obs: Observations) -> Observations:
        """Return `obs`, of any batch shape, normalized by the current statistics. Neither is changed."""
        if self.norm_obs and type(obs) is np.ndarray:
            return self._normalize_part(obs, self.obs_rms, None)
        return self._each_part(obs, self._normalize_part)

    def unnormalize_obs(self, obs: Observations) -> Observations:
        """Return what `normalize_obs` made `obs` from, clipping aside. Nothing is changed."""
        raw = self._view.raw_terminal(obs) if self._view else None
        return self._each_part(obs, self._unnormalize_part) if raw is None else raw

    def _each_part(
        self, obs: Observations, function: Callable[[np.ndarray, RunningMeanStd, Key], np.ndarray]
    ) -> Observations:
        if not self.norm_obs:
            return snapshot(obs)
        if not isinstance(self.obs_rms, dict):
            return function(obs, self.obs_rms, None)
        result, keys = copy.copy(obs), self.norm_obs_keys or ()
        for key, value in obs.items():
            result[key] = function(value, self.obs_rms[key], key) if key in keys else snapshot(value)
        return result

    def _normalize_part(self, array: np.ndarray, statistics: Any, key: Key) -> np.ndarray:
        if self._view and self._view.is_stacked(array, statistics, key):
            return self._view.normalize(self._standardize, array, statistics, key)
        return self._standardize(array, statistics)

    def _standardize(self, array: np.ndarray, statistics: RunningMeanStd) -> np.ndarray:
        if type(self)._normalize_obs is not sb3.VecNormalize._normalize_obs:  # noqa: SLF001 (a subclass's formula)
            return self._normalize_obs(array, statistics).astype(np.float32)
        return moments.standardize(array, statistics.mean, statistics.var, self.epsilon, self.clip_obs)

    def _unnormalize_part(self, array: np.ndarray, statistics: RunningMeanStd, key: Key) -> np.ndarray:
        if self._view and self._view.is_stacked(array, statistics, key):
            return self._view.unnormalize(self._unnormalize_obs, array, statistics, key)
        return self._unnormalize_obs(array, statistics)

    def normalize_reward(self, reward: np.ndarray) -> np.ndarray:
        """Return `reward` scaled by the current statistics. Neither is changed."""
        if self.norm_reward:
            return moments.rescale(reward, self.ret_rms.var, self.epsilon, self.clip_reward)
        return reward.astype(np.float32)

    def get_original_obs(self) -> Observations:
        """Return the latest raw observations. An off-policy algorithm gets them as its policy's shape has them."""
        # The one place where the caller matters. SB3 has no other hook, and scripts expect single frames.
        frame = inspect.currentframe()
        while frame and (caller := frame.f_locals.get("self")) is self:
            frame = frame.f_back
        return original_obs(self, caller.env) if isinstance(caller, OffPolicyAlgorithm) else snapshot(self.old_obs)

    def save(self, save_path: PathLike) -> None:
        """Write a file that SB3 opens too. If that fails, a file already there is left as it was."""
        plain = type(self) is VecNormalize
        files.write_pickle(as_path(save_path), files.stock_normalizer(self.__getstate__()) if plain else self)

    @staticmethod
    def load(load_path: PathLike, venv: sb3.VecEnv) -> "VecNormalize":
        """Wrap `venv` in the saved layer. No code in the file is run, except in a program under `vecenv run`.

        :raises ValueError: if the file is damaged, or `venv` does not fit its statistics or is normalized already.
        """
        venv = as_vec_env(venv)
        try:
            kind, state = files.read_normalizer(as_path(load_path))
        except BadFileError:
            if not PROGRAM.installed:
                raise
            with open(as_path(load_path), "rb") as file:  # the program has called SB3's method, which opens any pickle
                saved = Unpickler(file).load()
            kind, state = type(saved), {k: v for k, v in vars(saved).items() if k not in files.NOT_SAVED}
        if state.get("norm_obs") and is_normalized(venv):
            raise ValueError(
                f"{load_path} would normalize observations twice, as venv is already normalized. Pass the environment "
                "without its VecNormalize."
            )
        return attach(state, venv, load_path, VecNormalize if kind is sb3.VecNormalize else kind)

    def save_running_average(self, path: PathLike) -> None:
        """Write `obs_rms.pkl` and `ret_rms.pkl` into the folder `path`, as Stable Baselines 2 did."""
        as_path(path).mkdir(parents=True, exist_ok=True)
        for name in ("obs_rms", "ret_rms"):
            if name in vars(self):
                files.write_pickle(as_path(path) / f"{name}.pkl", vars(self)[name])

    def load_running_average(self, path: PathLike) -> None:
        """Take the statistics from the folder `path`, leaving the settings as they are."""
        loaded = {"ret_rms": files.read_running_average(as_path(path) / "ret_rms.pkl")}
        if "obs_rms" in vars(self):
            loaded["obs_rms"] = files.read_running_average(as_path(path) / "obs_rms.pkl")
            files.check_fit(loaded["obs_rms"], self.observation_space, as_path(path) / "obs_rms.pkl")
        vars(self).update(loaded)


def _what_to_normalize(venv: sb3.VecEnv) -> tuple[bool, list[str] | None]:
    """Return `norm_obs` and `norm_obs_keys` that leave discrete parts alone."""
    space = venv.observation_space
    parts = space_parts(space)
    if any(isinstance(part, spaces.Dict | spaces.Tuple) for part in parts.values()) or isinstance(space, spaces.Tuple):
        raise ValueError(f"VecNormalize cannot normalize observations from {space}. {ADVICE}")
    boxes = [key for key, part in parts.items() if isinstance(part, spaces.Box)]
    if isinstance(space, spaces.Dict):
        return bool(boxes), cast(list[str], boxes) if 0 < len(boxes) < len(parts) else None
    if not (boxes or any(map(Flatten.of, chain(venv)))):
        raise ValueError(
            f"VecNormalize only supports Box and Dict observations, not {space}. Pass norm_obs=False, or put "
            "vecenv.VecFlattenSpaces beneath it."
        )
    return bool(boxes), None


def _commit(statistics: RunningMeanStd, batch: np.ndarray, updated: moments.Moments | None) -> None:
    if updated and type(statistics) is RunningMeanStd and is_released(RunningMeanStd):
        statistics.mean, statistics.var, statistics.count = updated
    else:  # statistics of another class, or with a patch, keep their own books
        statistics.update(batch)


def original_obs(normalizer: sb3.VecNormalize, venv: sb3.VecEnv | None) -> Observations:
    """The latest raw observations, in the shape that `venv`, the outermost layer, gives them."""
    state = vars(normalizer)
    if isinstance(normalizer, VecNormalize) and not (state.get("_view") and state["_view"].venv is venv):
        state["_view"] = view_from(normalizer, venv)
    if state.get("_view"):
        return copy_of(state["_view"].latest)
    # SB3 puts a normalized terminal observation into a copy of these for a moment, which whole numbers would round.
    parts = by_key(snapshot(normalizer.old_obs))
    for key in files.observation_statistics(state):
        parts[key] = parts[key] if parts[key].dtype.kind == "f" else parts[key].astype(np.float32)
    return parts.get(None, parts)


def is_normalized(venv: sb3.VecEnv) -> bool:
    """Whether a layer of `venv` normalizes observations."""
    return any(isinstance(layer, sb3.VecNormalize) and layer.norm_obs for layer in chain(venv))


def attach(state: dict[str, Any], venv: sb3.VecEnv, source: object, kind: type = VecNormalize) -> VecNormalize:
    """Wrap `venv` in a normalizer whose settings and statistics are `state`, read from `source`."""
    if state["norm_obs"]:
        files.check_fit(state["obs_rms"], venv.observation_space, source)
    # A fresh layer supplies what belongs to this venv, and whatever an old file lacks.
    fresh = VecNormalize(
        venv, norm_obs=state["norm_obs"], clip_obs=state["clip_obs"], norm_obs_keys=state["norm_obs_keys"]
    )
    own = {
        "num_envs",
        "observation_space",
        "obs_spaces",
        "action_space",
        "render_mode",
        "metadata",
        "_seeds",
        "_options",
    }
    fresh.observation_space = Normalize(state, source).output_space(venv.observation_space)  # as its model has it
    normalizer: Any = kind.__new__(kind)  # type: ignore[call-overload]
    normalizer.__setstate__({**fresh.__getstate__(), **state, **{k: v for k, v in vars(fresh).items() if k in own}})
    normalizer.set_venv(venv)
    return normalizer


def normalize_reward_fn(reward_fn: RewardFn, vec_normalize: sb3.VecNormalize, norm_reward: bool = True) -> RewardFn:
    """Wrap a learned `reward_fn(obs, acts, next_obs, dones)` so that it takes raw observations.

    :param norm_reward: also pass its result through `vec_normalize.normalize_reward`.
    """

    def on_raw_observations(obs: Observations, acts: Actions, next_obs: Observations, dones: np.ndarray) -> np.ndarray:
        rewards = reward_fn(vec_normalize.normalize_obs(obs), acts, vec_normalize.normalize_obs(next_obs), dones)
        return vec_normalize.normalize_reward(np.asarray(rewards)) if norm_reward else rewards

    return on_raw_observations


def rebuild(venv: sb3.VecEnv, saved: Normalize) -> VecNormalize:
    """Wrap `venv` in a copy of the saved normalizer. A subclass is needed only if it changes observations."""
    if not (kind := saved.find_subclass()) and (saved.own_formula or saved.own_steps):
        raise ValueError(
            f"Training used {saved.subclass}, a subclass of VecNormalize that may normalize in a way of its own. "
            "Define or import that class first. If it leaves observations to its base, pass "
            f"ignore_layers=[{saved.subclass!r}]."
        )
    return attach(copy.deepcopy(saved.state), venv, saved.source, kind or VecNormalize)


KINDS[VecNormalize] = Kind(Normalize, rebuild)
