"""A checkpoint leaves out what is a secret by its name, and is the model all the same."""

import base64
import json
import zipfile

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import vecenv
from tests.oracle import run_script
from vecenv._files.secrets import Secrets, is_secret
from vecenv.serialize import load_model, resumable_learn, save_stable_model

SECRET = "marker-3f9a-77c1"
SAVE = """
import argparse, functools, os, torch, vecenv
from stable_baselines3.common.torch_layers import FlattenExtractor
from vecenv.serialize import save_stable_model
os.environ.update({variables})
TABLE = {table}
args = argparse.Namespace(rate=0.5, **TABLE)

class ScalingExtractor(FlattenExtractor):
    def __init__(self, space, logarithmic_scaling):
        super().__init__(space)
        self.logarithmic_scaling = logarithmic_scaling

    def forward(self, observations):
        for name in {used}:
            observations = observations * (2 if TABLE[name] == "log" else len(TABLE[name]) - 9)
        return observations * self.logarithmic_scaling

extractor = dict(features_extractor_class=ScalingExtractor, features_extractor_kwargs=dict(logarithmic_scaling=3))
model = vecenv.PPO("MlpPolicy", "Pendulum-v1", lambda left: left * args.rate, policy_kwargs=extractor, seed=0)
model.config = vars(args)
save_stable_model("saved", model)
print(model.predict(torch.ones(3).numpy(), deterministic=True)[0])
"""
LOAD = """
import os, numpy as np, stable_baselines3 as sb3
os.environ.update({variables})
if sys.argv[1] == "stock":
    sys.modules["vecenv"] = None
    policy = sb3.PPO.load("saved/model.pkl")
    policy.save("again")
    policy = sb3.PPO.load("again")
    assert policy.lr_schedule(0.5) == 0.25
else:
    from vecenv.serialize import load_policy
    policy = load_policy("ppo", "saved", trust_code=True)
print(policy.predict(np.ones(3, "f"), deterministic=True)[0])
"""
# Among them are the names of a module, a class and an argument, which the checkpoint needs.
strings = st.sampled_from(
    ["log", SECRET, f"Bearer {SECRET}", "stable_baselines3", "ScalingExtractor", "logarithmic_scaling"]
)
variables = st.dictionaries(st.sampled_from(["CONDA_DEFAULT_ENV", "SORT_KEY", "HF_TOKEN", "MODE"]), strings)
tables = st.dictionaries(st.sampled_from(["price", "volume", "api_key", "password", "keyboard"]), strings, min_size=1)


def stored_in(folder):
    with zipfile.ZipFile(folder / "saved/model.pkl") as archive:
        data = archive.read("data")
    entries = [each for each in json.loads(data).values() if isinstance(each, dict)]
    return data + b"".join(base64.b64decode(each.get(":serialized:", "")) for each in entries)


@pytest.mark.extended
@settings(max_examples=10)
@given(variables, tables, st.integers(0, 3))
@example({"CONDA_DEFAULT_ENV": "stable_baselines3"}, {"price": "log", "volume": "log"}, 2)
@example({"SORT_KEY": "stable_baselines3", "HF_TOKEN": "logarithmic_scaling"}, {"price": "log", "api_key": SECRET}, 1)
def test_a_model_acts_the_same_in_a_new_process(tmp_path_factory, variables, table, n_used):
    folder, used = tmp_path_factory.mktemp("model"), list(table)[:n_used]
    trained = run_script(folder, SAVE.format(variables=variables, table=table, used=used)).stdout
    named = [{**table, **variables}.get(name, "") for name in ("api_key", "password", "SORT_KEY", "HF_TOKEN")]
    secrets = [value for value in named if len(value) >= 12]
    uses_one = any(secret in table[name] for secret in secrets for name in used)
    assert SECRET not in secrets or SECRET.encode() not in stored_in(folder)
    for loader in ("stock", "vecenv"):
        loaded = run_script(folder, LOAD.format(variables={}), loader, check=False)
        assert "uses the secret" in loaded.stderr if uses_one else loaded.stdout == trained, loaded.stderr


def test_a_model_that_needs_a_secret_only_plays_with_that_very_one(tmp_path):
    trained = run_script(tmp_path, SAVE.format(variables={}, table={"api_key": SECRET}, used=["api_key"])).stdout
    assert SECRET.encode() not in stored_in(tmp_path)
    refused = run_script(tmp_path, LOAD.format(variables={"api_key": "another-value-123"}), "stock", check=False)
    assert "Set the environment variable api_key to the value that training had" in refused.stderr
    assert run_script(tmp_path, LOAD.format(variables={"api_key": SECRET}), "vecenv").stdout == trained


@pytest.mark.quick
def test_a_secret_in_an_attribute_needs_no_trust(tmp_path):
    (model := vecenv.A2C("MlpPolicy", "CartPole-v1")).tracker = {"webhook": SECRET, "project": "a long, plain name"}
    save_stable_model(tmp_path / "saved", model)
    tracker = load_model(tmp_path / "saved", vecenv.make_vec_env("CartPole-v1")).tracker
    assert SECRET.encode() not in stored_in(tmp_path) and tracker["project"] == "a long, plain name"
    with pytest.raises(RuntimeError, match="uses the secret webhook"):
        format(tracker["webhook"])


@pytest.mark.quick
def test_a_secret_is_known_by_its_name_and_its_length(monkeypatch):
    assert all(is_secret(name, "x" * 12) for name in ("token", "apiKey", "X-API-KEY", "db_password2", "credentials"))
    assert not any(is_secret(name, "x" * 12) for name in ("tokenizer", "key", "sort_key", "secretary", 3))
    assert not is_secret("token", "x" * 11)
    monkeypatch.setenv("SERVICE_KEY", SECRET)
    monkeypatch.setenv("KEYBOARD", "a layout with a name")
    assert Secrets().hidden_in(f"{SECRET}, a layout with a name") == "<SERVICE_KEY>, a layout with a name"


def test_hydras_configuration_counts_as_a_dict(tmp_path):
    def model(**changes):
        config = pytest.importorskip("omegaconf").OmegaConf.create(
            {"rate": 0.5, "tracker": {"token": SECRET}} | changes
        )
        return vecenv.A2C("MlpPolicy", "CartPole-v1", lambda left: left * config.rate, seed=0)

    resumable_learn(model(steps=10), 10, tmp_path / "saved")
    assert SECRET.encode() not in stored_in(tmp_path)
    assert load_model(tmp_path / "saved", model().env, trust_code=True).lr_schedule(0.5) == 0.25
    resumable_learn(model(steps=20), 20, tmp_path / "saved")
    with pytest.raises(ValueError, match="gave 0.25 where it now gives 0.125"):
        resumable_learn(model(rate=0.25), 20, tmp_path / "saved")
