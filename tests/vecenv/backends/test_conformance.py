"""What every backend must do."""

import copy
import threading
import time
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common import vec_env as sb3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor

import vecenv
from tests import envs
from tests.conftest import BACKENDS, each_on, on
from tests.envs import Counter, Sampled, replacing
from tests.oracle import assert_same, play

ZEROS = np.zeros(2, int)
REAL = {
    "CartPole": envs.cartpole,
    "Pendulum": partial(envs.pendulum, max_episode_steps=20),
    "HalfCheetah": partial(gym.make, "HalfCheetah-v5", max_episode_steps=20),
    "Pong": envs.pong,
    "Dict": partial(Sampled, envs.DICT),
    "Tuple": partial(Sampled, envs.TUPLE),
}
NEEDS = {"HalfCheetah": "mujoco", "Pong": "ale_py"}


@each_on("name", REAL, "dummy", "subproc", "packed", "caller", "auto", ray=["HalfCheetah", "Dict", "Tuple"])
@pytest.mark.first_stage(backend=["dummy", "packed"])
def test_steps_equal_sb3s(backend, name):
    pytest.importorskip(NEEDS.get(name, "gymnasium"))
    ours, theirs = backend([REAL[name]] * 3), sb3.DummyVecEnv([REAL[name]] * 3)
    assert_same(play(ours, 45), play(theirs, 45))
    assert_same(ours.reset_infos, theirs.reset_infos)
    assert (ours.observation_space, ours.action_space) == (theirs.observation_space, theirs.action_space)


@on("fork", "spawn")
@pytest.mark.parametrize("n_workers", ["auto", 1, 3, 9])
@pytest.mark.extended
def test_any_start_method_and_worker_count_equals_sb3(backend, n_workers):
    assert_same(
        play(backend([envs.cartpole] * 4, n_workers=n_workers), 40), play(sb3.DummyVecEnv([envs.cartpole] * 4), 40)
    )


_shapes = st.lists(st.integers(1, 3), max_size=3).map(tuple)
_leaves = st.one_of(
    st.builds(
        spaces.Box,
        st.just(0),
        st.just(9),
        _shapes,
        st.sampled_from([np.float16, np.float32, np.float64, np.uint8, np.int64]),
    ),
    st.builds(spaces.Discrete, st.integers(1, 5)),
    st.builds(spaces.MultiBinary, st.integers(1, 4)),
    st.builds(spaces.MultiDiscrete, st.lists(st.integers(1, 4), min_size=1, max_size=3)),
)
_spaces = (
    _leaves
    | st.lists(_leaves, min_size=1, max_size=3).map(spaces.Tuple)
    | st.dictionaries(st.sampled_from("abc"), _leaves, min_size=1).map(spaces.Dict)
)


@settings(max_examples=40)
@given(
    _spaces,
    _leaves,
    st.lists(st.integers(1, 6), min_size=1, max_size=4),
    st.sampled_from(["dummy", "packed", "caller"]),
)
@pytest.mark.extended
def test_generated_spaces_and_episode_lengths_equal_sb3s(space, action_space, lengths, name):
    env_fns = [partial(Sampled, space, action_space, length) for length in lengths]
    with BACKENDS[name](env_fns) as ours:
        assert_same(play(ours, 13), play(sb3.DummyVecEnv(env_fns), 13))


_scalars = st.one_of(
    st.booleans(),
    st.integers(-(2**70), 2**70),
    st.floats(allow_nan=False),
    st.floats(width=32, allow_nan=False).map(np.float32),
    st.integers(0, 9).flatmap(
        lambda n: st.sampled_from([np.int32(n), np.int64(n), np.float64(n), np.bool_(n), np.int8(n)])
    ),
)


@settings(max_examples=40)
@given(st.lists(st.dictionaries(st.sampled_from(["a", "b", 3]), _scalars), min_size=1, max_size=3), st.booleans())
@pytest.mark.extended
def test_generated_infos_keep_their_types(infos, alike):
    def env_fn(shift):
        return Counter(edit=lambda env, result: [*result[:4], dict(infos[(env.t + shift) % len(infos)])])

    env_fns = [partial(env_fn, 0 if alike else shift) for shift in range(3)]
    with BACKENDS["packed"](env_fns) as ours:
        assert_same(play(ours, 7), play(sb3.DummyVecEnv(env_fns), 7))


def test_a_space_of_no_fixed_size_is_pickled(backend):
    space = spaces.Dict({"words": spaces.Text(8), "items": spaces.Sequence(spaces.Discrete(3)), "vector": envs.VECTOR})
    single = Sampled(space)
    expected = [single.reset(seed=4)[0], single.step(0)[0]]
    venv = backend([partial(Sampled, space)] * 2)
    venv.seed(3)
    for batch, wanted in zip([venv.reset(), venv.step(ZEROS)[0]], expected):
        assert_same({key: batch[key][1] for key in wanted}, wanted)


def test_has_attr_agrees_with_sb3_on_a_wrapper_that_looks_up_its_own_attributes():
    class Configured(gym.Wrapper):
        def get_wrapper_attr(self, name):
            return 3 if name == "level" else super().get_wrapper_attr(name)

    for kind in (sb3.DummyVecEnv, vecenv.DummyVecEnv):
        venv = kind([lambda: Configured(Counter())])
        assert (venv.get_attr("level"), venv.has_attr("level"), venv.has_attr("nope")) == ([3], True, False)


@pytest.mark.quick
def test_attributes_and_methods(backend):
    venv = backend([Counter, lambda: envs.Jittery(Counter()), Counter])
    assert isinstance(venv, sb3.DummyVecEnv | sb3.SubprocVecEnv)
    assert venv.env_method("add", 1, b=2) == [3, 3, 3]
    venv.set_attr("speed", 4, indices=np.array([2]))
    assert venv.get_attr("speed", [-1, 0, 2, np.int64(1)]) == [4, 1, 4, 1]
    assert venv.get_attr("speed", 2) == [4]
    assert venv.get_attr("speed", []) == []
    assert venv.env_is_wrapped(envs.Jittery) == [False, True, False]
    assert venv.has_attr("lock")  # which cannot be pickled
    assert not venv.has_attr("nope")
    with pytest.raises(AttributeError, match="nope"):
        venv.get_attr("nope")
    with pytest.raises(IndexError, match="3 environments"):
        venv.get_attr("speed", 3)
    venv.set_attr("speed", 5)
    assert venv.get_attr("speed") == [5, 5, 5]
    assert venv.step([0, 0, 0])[0].tolist() == [[1, 1, 1]] * 3  # before any reset, as SB3 allows


@pytest.mark.quick
def test_seeds_and_options_apply_at_the_next_reset_once(backend):
    class NoOptions(Counter):
        def reset(self, seed=None):
            return super().reset(seed=seed)

    venv = backend([Counter, NoOptions])
    assert venv.seed(10) == [10, 11]
    venv.set_options([{"hard": True}, {}])
    before = np.random.get_state()
    venv.reset()
    assert (venv.get_attr("seen_seed"), venv.get_attr("seen_options")) == ([10, 11], [{"hard": True}, None])
    venv.reset()
    assert venv.get_attr("seen_seed") + venv.get_attr("seen_options") == [None] * 4
    assert_same(np.random.get_state(), before)


def test_rendering_equals_sb3s(backend):
    env_fns = [partial(Counter, render_mode="rgb_array")] * 3
    ours, theirs = backend(env_fns), sb3.DummyVecEnv(env_fns)
    for venv in (ours, theirs):
        play(venv, 2)
    assert_same(
        [ours.render(), ours.get_images(), ours.metadata], [theirs.render(), theirs.get_images(), theirs.metadata]
    )


@pytest.mark.quick
def test_an_env_may_reuse_its_array_and_info(backend):
    class Reusing(Counter):
        def __init__(self):
            super().__init__(2)
            self.array = np.zeros(3, np.float32)
            self.info = {"view": self.array}

        def observe(self):
            self.array[:] = self.t
            return self.array

        def step(self, action):
            return *super().step(action)[:4], self.info

    infos = [result[3][1] for result in play(backend([Reusing] * 2), 3)[1:]]
    assert infos[1]["terminal_observation"].tolist() == [2, 2, 2]
    assert [info["view"][0] for info in infos] == [1, 2, 1]
    assert "terminal_observation" not in infos[2]


def test_callers_may_overwrite_what_they_are_given(backend):
    def scribble(result):
        kept = copy.deepcopy(result)
        for part in result[:3] if isinstance(result, tuple) else [result]:
            part[...] = 1
        if isinstance(result, tuple):
            result[3][0]["mine"] = 1
            assert "mine" not in result[3][1]
        return kept

    ours = vecenv.VecNormalize(vecenv.VecFrameStack(backend([Counter] * 4), 2))
    assert_same(
        play(ours, 8, scribble), play(sb3.VecNormalize(sb3.VecFrameStack(sb3.DummyVecEnv([Counter] * 4), 2)), 8)
    )


def test_actions_arrive_as_given(backend):
    venv = backend([Counter] * 2)
    venv.reset()
    big = np.arange(4e5).reshape(2, -1)  # more than a socket takes at once
    for actions in (np.array([0.5, 1.5]), np.int8([1, 0]), [1, {"a": 2}], big, np.arange(4).reshape(2, 2).T, ZEROS):
        venv.step(actions)
        assert_same(venv.get_attr("action"), list(actions))


def test_a_wrong_number_of_actions(backend):
    venv = backend([Counter] * 2)
    with pytest.raises(ValueError, match="environment 1 would have none"):
        venv.step(ZEROS[:1])
    with pytest.raises(ValueError, match="Got 3 actions for 2 environments"):
        venv.step(np.zeros(3, int))
    assert venv.step(ZEROS[:2])[0].tolist() == [[1, 1, 1]] * 2


def test_the_same_values_in_another_form_are_accepted(backend):
    forms = [
        replacing(0, [2, 2, 2]),
        replacing(0, np.full((1, 3), 2.0)),
        replacing(1, np.array([2])),
        replacing(1, np.float64(2)),
    ]
    assert_same(play(backend(forms), 3), play(sb3.DummyVecEnv([Counter] * 4), 3))


def _without_a_key():
    return gym.wrappers.TransformObservation(Sampled(envs.DICT), lambda o: {"image": o["image"]}, envs.DICT)


_BAD = {
    "short": (replacing(0, np.float32([9])), ValueError, r"Environment 1 .* shape \(1,\).* shape \(3,\)"),
    "scalar": (replacing(0, 9.0), ValueError, r"Environment 1 .* shape \(\)"),
    "none": (replacing(0, [1, None, 1]), ValueError, "Environment 1 .* not an array of numbers"),
    "no reward": (replacing(1, None), ValueError, "Environment 1 returned the reward None"),
    "no info": (replacing(4, None), TypeError, "Environment 1 returned None as its info"),
    "lock": (
        partial(Counter, edit=lambda _, r: [*r[:4], {"guard": threading.Lock()}]),
        TypeError,
        r"Environment 1 .*info\['guard'\]",
    ),
    "old API": (
        partial(Counter, edit=lambda _, r: r[:3] + r[4:]),
        ValueError,
        "Environment 1 returned 4 values.*shimmy",
    ),
    "old API, wrapped": (
        lambda: gym.wrappers.TimeLimit(Counter(edit=lambda _, r: r[:4]), 9),
        ValueError,
        "Environment 1 returned 4 values",
    ),
}


@on("dummy", "packed")
@pytest.mark.parametrize("case", _BAD)
def test_bad_data_is_an_error_that_names_the_environment(backend, case):
    env_fn, kind, message = _BAD[case]
    with pytest.raises(kind, match=message):
        play(backend([Counter, env_fn]), 6)


@pytest.mark.first_stage(backend=["dummy"])
def test_a_missing_key_is_named(backend):
    with pytest.raises(ValueError, match=r"Environment 1 .* key 'vector'"):
        backend([partial(Sampled, envs.DICT), _without_a_key]).reset()


def test_calls_out_of_order_say_so(backend):
    venv = backend([Counter] * 2)
    with pytest.raises(RuntimeError, match="no step pending"):
        venv.step_wait()
    with pytest.raises(ValueError, match="could never return"):
        venv.recv()
    venv.step_async(ZEROS)
    assert venv.get_attr("speed") == [1, 1]
    assert venv.step_wait()[1].tolist() == [1, 1]
    venv.send([0], [1])
    with pytest.raises(RuntimeError, match=r"pending in environment 1\. Call recv"):
        venv.step(ZEROS)
    venv.recv()
    venv.close()
    venv.close()
    if type(venv) is vecenv.DummyVecEnv:  # as in SB3
        assert venv.get_attr("speed") == [1, 1] and venv.reset().shape[0] == len(venv.step(ZEROS)[1]) == 2
        return
    for call in (partial(venv.step, ZEROS), venv.reset, partial(venv.get_attr, "t"), venv.recv):
        with pytest.raises(RuntimeError, match="was closed"):
            call()


def test_each_env_fn_is_called_once_and_each_env_closed_once(backend, tmp_path):
    def logged():
        with open(tmp_path / "built", "a") as log:
            log.write("x")
        return Counter(closed_in=tmp_path)

    backend([logged] * 3).close()
    assert ((tmp_path / "built").read_text(), envs.closed_count(tmp_path)) == ("xxx", 3)


def test_first_ready_trajectories_equal_the_blocking_ones(backend):
    env_fns = [lambda: envs.Jittery(Sampled(envs.DICT))] * 3
    theirs, ours = sb3.VecFrameStack(sb3.DummyVecEnv(env_fns), 3), vecenv.VecFrameStack(backend(env_fns), 3)
    for venv in (ours, theirs):
        venv.seed(0)
        venv.reset()
    expected = [copy.deepcopy(theirs.step(np.full(3, t % 3))) for t in range(20)]
    taken, ready = np.zeros(3, int), np.arange(3)
    while taken.min() < 20:
        ours.send(taken[ready] % 3, ready)
        observations, rewards, dones, infos, ready = ours.recv()
        for row, index in enumerate(ready):
            wanted = expected[taken[index]]
            assert_same([o[row] for o in observations.values()], [o[index] for o in wanted[0].values()])
            assert_same([rewards[row], dones[row], infos[row]], [part[index] for part in wanted[1:]])
        taken[ready] += 1
        ready = ready[taken[ready] < 20]


@on("subproc", "ray")
def test_a_slow_environment_holds_up_no_other(backend, tmp_path):
    def wait_for_the_gate(env, result):
        while not (tmp_path / "gate").exists():
            time.sleep(0.01)
        return result

    venv = backend([partial(Counter, edit=wait_for_the_gate), Counter])
    venv.reset()
    venv.send(ZEROS)
    for _ in range(10):
        assert venv.recv()[4].tolist() == [1]
        venv.send([0], [1])
    venv.recv()
    assert venv.recv(timeout=0.05)[0].shape == (0, 3)
    (tmp_path / "gate").touch()
    assert venv.recv()[4].tolist() == [0]


@pytest.mark.quick
def test_make_vec_env_equals_sb3s(backend, tmp_path):
    arguments = ("CartPole-v1", 3, 5, 2, str(tmp_path), partial(gym.wrappers.TimeLimit, max_episode_steps=9))
    theirs, ours = make_vec_env(*arguments), vecenv.make_vec_env(*arguments, vec_env_cls=backend)
    assert_same(
        [ours.action_space.sample(), ours.reset(), ours.render_mode],
        [theirs.action_space.sample(), theirs.reset(), "rgb_array"],
    )
    assert_same(play(ours, 20), play(theirs, 20))
    assert ours.env_is_wrapped(Monitor) == [True] * 3
    assert sorted(path.name for path in tmp_path.iterdir()) == [f"{rank}.monitor.csv" for rank in (2, 3, 4)]
