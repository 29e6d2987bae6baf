"""No loader and no command runs what a file holds or names, unless the user trusts it."""

import base64
import hashlib
import io
import json
import os
import pickle
import pickletools
import shutil
import sys
import zipfile
from contextlib import suppress
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.torch_layers import FlattenExtractor

import vecenv
from tests.oracle import ROOT, assert_same, run_script, weights_of
from tests.serialize.resuming.scripts import her
from vecenv._cli import main
from vecenv.serialize import export_onnx, load_model, load_policy, make_eval_env, save_stable_model
from vecenv.serialize._checkpoint.known_objects import _CLASSES, _INSTANCES, ModelBuilder
from vecenv.wrappers._statistics.inert_pickle import parse

pendulums = partial(vecenv.make_vec_env, "Pendulum-v1", env_kwargs={"max_episode_steps": 3})


class Marker:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    venv = vecenv.VecNormalize(pendulums(wrapper_class=gym.wrappers.NormalizeObservation))
    noise = NormalActionNoise(np.zeros(1), np.ones(1))
    model = vecenv.SAC("MlpPolicy", venv, buffer_size=9, action_noise=noise, policy_kwargs={"net_arch": [2]})
    save_stable_model(folder, model.learn(4), replay_buffer=True)
    return folder


def edit_manifest(folder, edit=lambda manifest: None):
    manifest = json.loads((folder / "manifest.json").read_text())
    for name, entry in manifest["files"].items():
        content = (folder / name).read_bytes()
        entry.update(size=len(content), sha256=hashlib.sha256(content).hexdigest())
    edit(manifest)
    (folder / "manifest.json").write_text(json.dumps(manifest))


def members_of(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def write_members(path, members, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(name, content)


def with_pickle(members, key, pickled):
    entry = {":serialized:": base64.b64encode(pickled).decode()}
    return {**members, "data": json.dumps({**json.loads(members["data"]), key: entry})}


def open_in_every_way(path, scratch):
    venv = pendulums(wrapper_class=gym.wrappers.NormalizeObservation)
    for load in (partial(load_policy, "auto"), partial(load_model, venv=venv), make_eval_env):
        with suppress(ValueError, ModuleNotFoundError):
            load(path)
    for command in (["inspect"], ["evaluate", "--episodes", "1"], ["convert"]):
        main([command[0], str(path), *command[1:], *[str(scratch / "converted")] * (command == ["convert"])])


@pytest.mark.filterwarnings("ignore")
def test_no_attribute_member_or_file_is_run(original, tmp_path, capsys):
    marker, members = Marker(tmp_path / "ran"), members_of(original / "model.pkl")
    torch.save({"weight": marker}, tensors := io.BytesIO())
    keys = [key for key, value in json.loads(members["data"]).items() if isinstance(value, dict)]
    archives = [with_pickle(members, key, pickle.dumps(marker)) for key in [*keys, "gamma", "env", "new"]]
    for name in [*(name for name in members if name.endswith(".pth")), "new.pth"]:
        archives += [{**members, name: content} for content in (tensors.getvalue(), pickle.dumps(marker))]
    folder = shutil.copytree(original, tmp_path / "checkpoint")
    for archive in archives:
        write_members(folder / "model.pkl", archive)
        edit_manifest(folder)
        open_in_every_way(folder, tmp_path)
    for name in ("vec_normalize.pkl", "wrapper_statistics.pkl", "replay_buffer.pkl"):
        shutil.copytree(original, folder, dirs_exist_ok=True)
        (folder / name).write_bytes(pickle.dumps(marker))
        edit_manifest(folder)
        open_in_every_way(folder, tmp_path)
    assert len(archives) > 20 and not (tmp_path / "ran").exists()
    with pytest.raises(ValueError, match="does not hold a replay buffer"):
        load_model(folder, pendulums(), trust_code=True)
    assert (tmp_path / "ran").exists()  # so the marker works


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["model.zip", "model.pkl", "vecnormalize.pkl", "obs_rms.pkl", "replay_buffer.pkl"])
def test_no_file_of_another_library_is_run(name, original, tmp_path, capsys):
    (folder := tmp_path / "theirs").mkdir()
    members = {key: each for key, each in members_of(original / "model.pkl").items() if key != "vecenv.txt"}
    pickled = pickle.dumps(Marker(tmp_path / "ran"))
    if name == "model.zip":
        write_members(folder / name, with_pickle(members, "policy_kwargs", pickled))
    else:
        (folder / name).write_bytes(pickled)
    if not name.startswith("model"):
        write_members(folder / "model.zip", members)
    open_in_every_way(folder, tmp_path)
    with suppress(ValueError):
        load_model(folder, pendulums(), statistics=False)
    if name == "model.zip":
        with pytest.raises(ValueError, match=r"policy_kwargs holds (posix|nt)\.mkdir.*custom_objects.*trust_code=True"):
            export_onnx(folder, tmp_path / "policy.onnx", statistics=False)
    assert not (tmp_path / "ran").exists()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "edit",
    [
        lambda m: m.update(algorithm_class="planted:Model"),
        lambda m: m["environment"].update(id="Planted-v0", module="planted"),
        lambda m: m["environment"].update(id="planted:Planted-v0"),
        lambda m: m["environment"].update(id=None, entry_point="planted:Task"),
        lambda m: m["environment"]["wrappers"][0].update(name="planted:Wrapper"),
        lambda m: m["layers"][0].update(subclass="Normalizer", module="planted", whole=True),
    ],
)
def test_no_module_is_imported_because_a_manifest_names_it(edit, original, tmp_path, monkeypatch, capsys):
    (tmp_path / "planted.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    edit_manifest(folder := shutil.copytree(original, tmp_path / "checkpoint"), edit)
    open_in_every_way(folder, tmp_path)
    assert "planted" not in sys.modules


_NAMES = [
    *("os system", "builtins eval", "builtins getattr", "builtins type", "subprocess Popen", "torch load"),
    *("torch.jit._script ScriptModule", "torch.fx.graph_module GraphModule", "numpy load", "numpy zeros"),
    *("functools partial", "torch.nn.modules.activation ReLU", "collections OrderedDict", "copyreg _reconstructor"),
    *("stable_baselines3.common.utils FloatSchedule", "stable_baselines3.ppo.ppo PPO", "collections defaultdict"),
    *("cloudpickle.cloudpickle _make_function", "torch._utils _rebuild_tensor_v2", "torch.storage _load_from_bytes"),
]
_GLOBALS = st.sampled_from(_NAMES).map(lambda name: b"c" + name.replace(" ", "\n").encode() + b"\n")


def _composed(parts):
    pair, many = st.tuples(parts, parts), st.lists(parts, max_size=4).map(b"".join)
    return st.one_of(
        many.map(lambda items: b"(" + items + b"t"),
        st.tuples(parts, many, st.sampled_from([b"R", b"\x81"])).map(lambda c: c[0] + b"(" + c[1] + b"t" + c[2]),
        pair.map(lambda two: b"".join(two) + b"b"),
        parts.map(lambda value: b"}Vvalue_schedule\n" + value + b"s"),
    )


def _is_on_the_list(value):
    if isinstance(value, partial):
        return all(map(_is_on_the_list, (value.func, value.args, value.keywords)))
    if isinstance(value, dict | tuple | list):
        return all(map(_is_on_the_list, value.values() if isinstance(value, dict) else value))
    if isinstance(value, type):
        return issubclass(value, _CLASSES) and not value.__module__.startswith(("torch.jit", "torch.fx"))
    return _is_on_the_list(vars(value)) if isinstance(value, _INSTANCES) else isinstance(value, str | int | None)


@settings(max_examples=400)
@given(st.recursive(_GLOBALS | st.sampled_from([b"N", b"K\x01", b"Vtext\n", b"}"]), _composed, max_leaves=8))
def test_the_unpickler_only_ever_builds_what_is_on_its_list(pickled):
    list(pickletools.genops(pickled + b"."))
    with suppress(ValueError):
        assert _is_on_the_list(ModelBuilder().build(parse(pickled + b".")))


def test_a_schedule_is_not_needed_to_play_and_must_be_given_or_trusted_to_train(tmp_path):
    model = vecenv.PPO("MlpPolicy", pendulums(), lambda left: left / 8, clip_range=lambda left: left / 4)
    save_stable_model(tmp_path, model)
    assert_same(weights_of(load_policy("ppo", tmp_path)), weights_of(model))
    with pytest.raises(ValueError, match="learning_rate holds the function.*clip_range holds.*custom_objects"):
        load_model(tmp_path, pendulums())
    assert load_model(tmp_path, pendulums(), learning_rate=0.5, clip_range=0.1).clip_range(1) == 0.1
    assert load_model(tmp_path, pendulums(), trust_code=True).lr_schedule(1) == 1 / 8


@pytest.mark.extended
def test_a_class_of_the_script_is_taken_from_the_running_program(tmp_path):
    code = """
        import torch, vecenv
        from stable_baselines3.common.torch_layers import FlattenExtractor
        from vecenv.serialize import *
        if sys.argv[1] != "absent":
            class Doubled(FlattenExtractor):
                def forward(self, x):
                    return print(sys.argv[1]) or 2 * x
        venv = vecenv.make_vec_env("CartPole-v1")
        if sys.argv[1] == "save":
            save_stable_model("run", vecenv.A2C("MlpPolicy", venv, policy_kwargs={"features_extractor_class": Doubled}))
        else:
            load_policy("a2c", "run").predict(venv.reset())
            assert load_model("run", venv).learn(5).policy.features_extractor_class is Doubled
    """
    run_script(tmp_path, code, "save")
    assert set(run_script(tmp_path, code, "defined").stdout.split()) == {"defined"}
    assert (
        "holds __main__.Doubled. If that is a class of yours"
        in run_script(tmp_path, code, "absent", check=False).stderr
    )


@pytest.mark.parametrize("copy_info_dict", [False, True])
def test_ordinary_models_and_buffers_need_no_flag(copy_info_dict, tmp_path):
    model = her()
    model.replay_buffer.copy_info_dict = copy_info_dict
    save_stable_model(tmp_path / "ours", model.learn(30), replay_buffer=True)
    model.save(tmp_path / "model.zip")
    model.save_replay_buffer(tmp_path / "replay_buffer.pkl")
    for path in (tmp_path / "ours", tmp_path / "model.zip"):
        loaded = load_model(path, her().env, statistics=False)
        assert_same(loaded.replay_buffer.observations, model.replay_buffer.observations)
        assert_same(loaded.replay_buffer.infos[:20].tolist(), model.replay_buffer.infos[:20].tolist())
        assert loaded.learn(10, reset_num_timesteps=False).num_timesteps == 40
    kwargs = {"activation_fn": partial(torch.nn.LeakyReLU, 0.3), "features_extractor_class": FlattenExtractor}
    save_stable_model(tmp_path / "leaky", sb3.A2C("MlpPolicy", pendulums(), policy_kwargs=kwargs))
    assert load_model(tmp_path / "leaky", pendulums()).policy.activation_fn().negative_slope == 0.3


@pytest.mark.skipif(not (ROOT.parent / "shared/corpus").exists(), reason="../shared/corpus is absent")
def test_the_constant_in_an_old_schedule_is_read():
    model = load_model(
        ROOT.parent / "shared/corpus/sb3-1.0-ppo-acrobot", gym.make("Acrobot-v1"), n_steps=8, batch_size=8
    )
    assert (
        model.learn(8).clip_range(0.5) == 0.2
        and type(model.clip_range.value_schedule) is sb3.common.utils.ConstantSchedule
    )
    assert load_model(ROOT.parent / "shared/corpus/sb3-2.4-a2c-pendulum", gym.make("Pendulum-v1")).num_timesteps > 0


def _sparse(path):
    with open(path, "r+b") as file:
        file.truncate(20 * 2**30)


@pytest.mark.skipif(sys.platform == "win32", reason="its files are not sparse")
@pytest.mark.parametrize("name", ["model.pkl", "vec_normalize.pkl", "manifest.json"])
def test_a_huge_file_is_refused_by_the_limit(name, original, tmp_path):
    _sparse((folder := shutil.copytree(original, tmp_path / "checkpoint")) / name)
    with pytest.raises(ValueError, match=f"{name} cannot be read: it is larger than the limit"):
        load_policy("auto", folder)


def test_a_small_file_that_asks_for_much_is_refused_by_the_limit(original, tmp_path):
    members = {key: each for key, each in members_of(original / "model.pkl").items() if key != "vecenv.txt"}
    wide = json.dumps({**json.loads(members["data"]), "policy_kwargs": {"net_arch": [10**5] * 2}})
    for data in (b"[" + b"[]," * 10**6 + b"[]]", wide):
        write_members(tmp_path / "model.zip", {**members, "data": data}, zipfile.ZIP_DEFLATED)
        with pytest.raises(ValueError, match="the limit of"):
            load_policy("auto", tmp_path / "model.zip", statistics=False)
    Path(shutil.copytree(original, tmp_path / "checkpoint"), "manifest.json").write_bytes(
        b"[" + b"[]," * 10**6 + b"[]]"
    )
    with pytest.raises(ValueError, match="the limit of"):
        load_policy("auto", tmp_path / "checkpoint")
