"""Pickles of earlier releases name modules that have moved since."""

import pickle

import numpy as np
import pytest

import vecenv
from tests.oracle import ROOT
from vecenv.serialize import NormalizePolicy, SaveCheckpoints
from vecenv.wrappers import EpisodeHook, LogEnvHealth


@pytest.mark.skipif(np.__version__.startswith("1."), reason="NumPy 2 wrote the fixture")
def test_objects_that_an_earlier_release_pickled_still_work():
    model, policy, actions, *others = pickle.loads((ROOT / "tests/fixtures/objects_ef47fe5.pkl").read_bytes())
    assert [*map(type, (model, policy, *others))] == [
        vecenv.DQN,
        NormalizePolicy,
        SaveCheckpoints,
        LogEnvHealth,
        EpisodeHook,
    ]
    observations = np.linspace(-2, 2, 40, dtype=np.float32).reshape(10, 4)
    for each in (model, policy):
        assert each.predict(observations, deterministic=True)[0].tolist() == actions
    assert not [name for name in vars(model) if "lean" in name]
    model.set_env(vecenv.make_vec_env("CartPole-v1"))
    assert model.learn(8).num_timesteps == 8
