"""What is scored is what was trained on, and a checkpoint gives nothing away."""

import base64
import json
import zipfile
from collections import deque

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
from stable_baselines3.common.callbacks import EvalCallback

import vecenv
from tests import envs
from tests.oracle import run_script
from vecenv._cli import main
from vecenv.serialize import SaveBestCheckpoint, load_model, load_policy, make_eval_env, save_stable_model

SECRET = "hush-1234-hush"


def everything_in(folder):
    with zipfile.ZipFile(folder / "model.pkl") as archive:
        entries = [each for each in json.loads(archive.read("data")).values() if isinstance(each, dict)]
    pickles = [base64.b64decode(each.get(":serialized:", "")) for each in entries]
    return b"".join([*pickles, *(path.read_bytes() for path in folder.iterdir())])


@pytest.mark.extended
def test_no_secret_from_a_default_a_variable_or_a_configuration(tmp_path, monkeypatch):
    code = """
        import argparse, functools, os, gymnasium as gym, vecenv
        from gymnasium.envs.classic_control import CartPoleEnv
        from stable_baselines3.common.torch_layers import FlattenExtractor
        from vecenv.serialize import load_model, make_eval_env, save_stable_model
        config = {"lr": 0.5, "shape": "linear", "token": sys.argv[1]}
        args = argparse.Namespace(clip=0.4, token=sys.argv[1])
        class Remote(CartPoleEnv):
            def __init__(self, api_key=os.environ["API_KEY"]):
                super().__init__()
                self.api_key = api_key
        class Fetching(FlattenExtractor):
            def __init__(self, space, key=os.environ["API_KEY"]):
                super().__init__(space)
        class Schedule:
            def __init__(self, args):
                self.args = args
            def __call__(self, left):
                return left * vars(self.args)["clip"]
        venv = vecenv.make_vec_env(Remote, env_kwargs={"api_key": os.environ["API_KEY"]})
        extractor = {"features_extractor_class": Fetching, "features_extractor_kwargs": {}}
        model = vecenv.PPO(
            "MlpPolicy", venv, lambda left: left * config.get("lr") * (config["shape"] == "linear"),
            clip_range=Schedule(args), policy_kwargs=extractor,
        )
        save_stable_model("saved", model)
        print(make_eval_env("saved").get_attr("api_key"), load_model("saved", venv, learning_rate=0.1).clip_range(0.5))
    """
    monkeypatch.setenv("API_KEY", SECRET)
    assert run_script(tmp_path, code, "hush-of-the-command-line").stdout == f"[{SECRET!r}] 0.2\n"
    assert b"hush" not in everything_in(tmp_path / "saved")
    monkeypatch.delenv("API_KEY")
    model = sb3.PPO.load(tmp_path / "saved/model.pkl")
    assert (model.lr_schedule(0.5), model.clip_range(0.5)) == (0.25, 0.2)


class Levels(envs.DataWalk):
    def __init__(self):
        super().__init__(np.eye(3))
        self.level, self.mode, self.drawn = 1, "easy", np.random.default_rng().random()


def _altered(env, **attributes):
    vars(env.unwrapped).update(attributes)
    return env


def _with_set_attr(backend):
    venv = vecenv.make_vec_env("CartPole-v1", vec_env_cls=backend)
    model = vecenv.A2C("MlpPolicy", venv).learn(5)
    venv.set_attr("gravity", 30)
    return model


@pytest.mark.parametrize(
    "make",
    [
        lambda: sb3.A2C("MlpPolicy", _altered(gym.make("CartPole-v1"), gravity=30)).learn(5),
        lambda: vecenv.A2C("MlpPolicy", _altered(gym.make("CartPole-v1"), gravity=30)).learn(5),
        lambda: _with_set_attr(vecenv.DummyVecEnv),
        lambda: _with_set_attr(vecenv.SubprocVecEnv),
    ],
)
def test_an_attribute_that_the_script_set_is_that_of_evaluation(make, tmp_path):
    save_stable_model(tmp_path, model := make())
    assert make_eval_env(tmp_path).get_attr("gravity") == make_eval_env(model).get_attr("gravity") == [30]
    changed = make_eval_env(tmp_path, env_kwargs={"sutton_barto_reward": True, ".length": 2})
    assert [changed.get_attr(name) for name in ("gravity", "_sutton_barto_reward", "length")] == [[30], [True], [2]]
    model.env.close()


def test_of_an_own_environment_a_number_is_recorded_and_a_text_is_asked_for(tmp_path):
    venv = vecenv.make_vec_env(Levels)
    _altered(venv.envs[0], level=3, mode="hard")
    save_stable_model(tmp_path, vecenv.A2C("MlpPolicy", venv).learn(5))
    with pytest.raises(ValueError, match=r"attribute mode .*env_kwargs=\{'.mode'"):
        make_eval_env(tmp_path)
    rebuilt = make_eval_env(tmp_path, env_kwargs={".mode": "hard"})
    assert rebuilt.get_attr("level") == [3] and rebuilt.get_attr("drawn") != venv.get_attr("drawn")


def test_so_is_a_field_of_mujocos_model(tmp_path):
    (env := gym.make("InvertedPendulum-v5")).unwrapped.model.opt.gravity[2] = -1
    save_stable_model(tmp_path, vecenv.A2C("MlpPolicy", env))
    assert make_eval_env(tmp_path).get_attr("model")[0].opt.gravity.tolist() == [0, 0, -1]


@pytest.mark.parametrize(("n_envs", "reset"), [(2, True), (1, False)])
def test_statistics_of_an_earlier_run_are_not_applied(n_envs, reset, tmp_path):
    venv = vecenv.VecNormalize(vecenv.make_vec_env("CartPole-v1"))
    sb3.A2C("MlpPolicy", venv).learn(200).save(tmp_path / "model")
    venv.save(tmp_path / "vecnormalize.pkl")
    assert load_policy("auto", tmp_path).vec_normalize
    later = sb3.A2C.load(tmp_path / "model", vecenv.make_vec_env("CartPole-v1", n_envs))
    later.learn(100, reset_num_timesteps=reset).save(tmp_path / "model")
    with pytest.raises(ValueError, match="trained on without them.*statistics=False"):
        load_policy("auto", tmp_path)
    assert not load_policy("auto", tmp_path, statistics=False).vec_normalize


def test_a_loaded_model_writes_nowhere_that_its_file_names_and_says_how_to_pass_a_buffer_by(tmp_path):
    sb3.DQN("MlpPolicy", "CartPole-v1", tensorboard_log=str(tmp_path / "theirs")).save(tmp_path / "model")
    (tmp_path / "replay_buffer.pkl").write_bytes(b"\x80\x04]\x94.")
    with pytest.raises(ValueError, match="replay_buffer=False"):
        load_model(tmp_path, envs.cartpole())
    load_model(tmp_path, envs.cartpole(), replay_buffer=False).learn(4)
    load_model(tmp_path, envs.cartpole(), replay_buffer=False, tensorboard_log=str(tmp_path / "mine")).learn(4)
    assert not (tmp_path / "theirs").exists() and (tmp_path / "mine").exists()


@pytest.mark.extended
def test_what_is_saved_loads(tmp_path):
    model = vecenv.A2C("MlpPolicy", "CartPole-v1", stats_window_size=100_000)
    model.ep_info_buffer = deque([{"r": n / 7, "l": n, "t": n / 9} for n in range(100_000)], 100_000)
    save_stable_model(tmp_path, model)
    assert len(load_model(tmp_path, envs.cartpole()).ep_info_buffer) == 100_000
    space = gym.spaces.Dict({f"k{n}": gym.spaces.Box(0, 1, (1,)) for n in range(3000)})
    with pytest.raises(ValueError, match="would not load"):
        vecenv.VecNormalize(vecenv.DummyVecEnv([lambda: envs.Sampled(space, envs.CONTINUOUS)])).save(tmp_path / "many")


def test_a_layer_without_a_name_is_an_error_that_names_the_entry(tmp_path):
    save_stable_model(tmp_path, vecenv.A2C("MlpPolicy", vecenv.VecCheckNan(vecenv.make_vec_env("CartPole-v1"))))
    manifest = tmp_path / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"VecCheckNan"', "null"))
    with pytest.raises(ValueError, match="manifest.json cannot be read: the name of one of its layers is null"):
        load_policy("auto", tmp_path)


def test_a_score_has_its_standard_error(tmp_path, capsys):
    model = vecenv.A2C("MlpPolicy", vecenv.make_vec_env("CartPole-v1"), seed=0)
    options = {"eval_freq": 50, "log_path": tmp_path, "deterministic": False, "verbose": 0}
    model.learn(50, scorer := EvalCallback(make_eval_env(model), SaveBestCheckpoint(tmp_path / "best"), **options))
    error = json.loads((tmp_path / "best/manifest.json").read_text())["score"]["standard_error"]
    assert error == pytest.approx(pytest.importorskip("scipy.stats").sem(scorer.evaluations_results[0])) and error > 0
    assert main(["inspect", str(tmp_path / "best")]) == 0 and f"standard error {error:.2f}" in capsys.readouterr().out


class Grid(gym.Env):
    """Its second cell is set at the end of each episode."""

    observation_space, action_space = gym.spaces.Box(0, 1, (2,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.zeros(2, np.float32), {}

    def step(self, action):
        self.t += 1
        return np.float32([self.t % 2, self.t == 19]), 0.0, self.t == 20, False, {}


def test_a_cell_that_is_rarely_set_raises_no_question(tmp_path, capsys):
    venv = vecenv.VecNormalize(vecenv.make_vec_env(Grid))
    venv.obs_rms.update(np.stack([np.arange(9999) % 2, np.arange(9999) % 1000 == 0], 1))
    save_stable_model(tmp_path, vecenv.A2C("MlpPolicy", venv))
    assert main(["evaluate", str(tmp_path), "--episodes", "2"]) == 0
    assert capsys.readouterr().out.count("\n") == 1
