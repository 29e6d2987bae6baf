import sys

import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces

from tests.serialize.agents import CORE, bare_env, trained
from vecenv.serialize import export_onnx, load_policy, save_stable_model

_CASES = [
    (name, *case, {})
    for name in CORE
    for case in [("normalize, stride", "vector"), ("stack", "image"), ("stack, some keys", "dict")]
]
_CASES += [
    ("PPO", "bare", "vector", {"actions": spaces.MultiDiscrete([3, 2])}),
    ("PPO", "normalize", "vector", {"actions": spaces.MultiBinary(3)}),
    ("PPO", "stack, normalize", "vector", {"use_sde": True, "policy_kwargs": {"squash_output": True}}),
    ("SAC", "normalize", "vector", {"use_sde": True}),
    ("TQC", "normalize", "vector", {}),
]


@pytest.mark.parametrize(("algorithm", "layers", "space", "settings"), _CASES)
def test_the_export_acts_as_the_policy_for_1000_steps(algorithm, layers, space, settings, tmp_path):
    save_stable_model(tmp_path, trained(algorithm, layers, space, **settings))
    export_onnx(tmp_path, tmp_path / "out/policy.onnx")
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["policy.onnx"]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session, policy = onnxruntime.InferenceSession(tmp_path / "out/policy.onnx", options), load_policy("auto", tmp_path)
    venv = bare_env(algorithm, space, 3, settings.get("actions"))
    venv.seed(0)
    observations, starts, state = venv.reset(), np.ones(3, bool), None
    inputs = {entry.name: entry for entry in session.get_inputs()}
    histories = {
        name: np.ones([3, *entry.shape[1:]], entry.type[7:-1].replace("float", "float32"))
        for name, entry in inputs.items()
        if "history" in name
    }
    for _ in range(1000):
        expected, state = policy.predict(observations, state, starts, deterministic=True)
        feed = (
            {f"observation.{key}": part for key, part in observations.items()}
            if space == "dict"
            else {"observation": observations}
        )
        actions, *following = session.run(
            ["action", *(f"next_{name}" for name in histories)],
            {**feed, **histories, **({"episode_start": starts} if histories else {})},
        )
        histories = dict(zip(histories, following))
        assert actions.shape == expected.shape
        assert np.abs(actions - expected).max() <= 1e-5
        observations, _, starts, _ = venv.step(expected)


def test_what_cannot_be_exported_says_why(tmp_path, monkeypatch):
    save_stable_model(tmp_path, trained("RecurrentPPO"))
    with pytest.raises(ValueError, match="RecurrentActorCriticPolicy cannot be exported"):
        export_onnx(tmp_path, tmp_path / "policy.onnx")
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ImportError, match=r'pip install "vecenv\[onnx\]"'):
        export_onnx(tmp_path, tmp_path / "policy.onnx")
