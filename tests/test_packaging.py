"""Installed outside the checkout, it runs the main job, also beside a user's own modules of the same names."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from tests.oracle import ROOT, installed_copy

_JOB = """
import sys, wrappers, serialize, rollout
sys.meta_path[:] = [finder for finder in sys.meta_path if "editable" not in repr(finder).lower()]
from stable_baselines3 import PPO
import vecenv, vecenv.rollout
from vecenv.serialize import load_policy, save_stable_model
from vecenv.wrappers._transforms import moments

with vecenv.make_vec_env("CartPole-v1", 2, vec_env_cls=vecenv.SubprocVecEnv) as bare:
    save_stable_model(sys.argv[1], PPO("MlpPolicy", vecenv.VecNormalize(bare), n_steps=32).learn(64))
    assert load_policy("ppo", sys.argv[1]).predict(bare.reset())[0].shape == (2,)
print(moments.__file__, moments.kernel is not None)
"""


def _run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, timeout=170, **options).stdout


@pytest.fixture
def source(tmp_path):
    copy = tmp_path / "source"
    for name in ("vecenv", "wrappers", "serialize", "rollout"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    return copy


@pytest.mark.parametrize("way", ["wheel", "git, with no compiler"])
@pytest.mark.extended
def test_an_installed_copy_runs_the_main_job(way, source, tmp_path):
    pip, site, project = (sys.executable, "-m", "pip", "--quiet"), tmp_path / "site", tmp_path / "project"
    if way == "wheel":
        _run(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, source)
        _run(*pip, "install", "--no-deps", "--target", site, *tmp_path.glob("*.whl"))
    else:
        for command in ("init -q", "add .", "-c user.name=test -c user.email=test@example.com commit -qm test"):
            _run("git", *command.split(), cwd=source)
        _run(
            *pip, "install", "--no-deps", "--target", site, f"git+{source.as_uri()}", env={**os.environ, "CC": "false"}
        )
    assert sorted(path.name.partition("-")[0] for path in site.iterdir()) == ["bin", "vecenv", "vecenv"]
    assert (site / "vecenv/py.typed").exists()
    project.mkdir()
    for name in ("wrappers", "serialize", "rollout"):
        (project / f"{name}.py").touch()
    printed = _run(sys.executable, "-c", _JOB, "run", cwd=project, env={**os.environ, "PYTHONPATH": str(site)})
    compiled = way == "wheel" and shutil.which("cc") is not None and not np.__version__.startswith("1.")
    assert printed == f"{site}/vecenv/wrappers/_transforms/moments.py {compiled}\n"


@pytest.mark.extended
def test_a_checkout_runs_without_being_installed(source, tmp_path):
    job = _JOB.replace(", wrappers, serialize, rollout", "")
    assert _run(sys.executable, "-c", job, tmp_path / "run", cwd=source).startswith(f"{source}/wrappers/")


def test_imports_run_one_way(tmp_path):
    installed_copy(tmp_path)
    linter = shutil.which("lint-imports", path=os.path.dirname(sys.executable))
    assert " 0 broken" in _run(linter, "--config", ROOT / "pyproject.toml", cwd=tmp_path)
