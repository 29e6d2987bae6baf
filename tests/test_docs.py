"""The README's code, the manual's, the examples and the benchmarks all run."""

import importlib.util
import json
import math
import os
import re
import runpy
import subprocess
import sys

import pytest

from tests.oracle import ROOT, installed_copy, run_cell, run_script

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def _blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def _python(folder, *words):
    done = subprocess.run([sys.executable, *words], cwd=folder, capture_output=True, text=True, timeout=170)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


@pytest.mark.parametrize("page", [page for page in PAGES if _blocks(page, "python")], ids=lambda page: page.name)
@pytest.mark.first_stage(page=[ROOT / "README.md", ROOT / "docs/index.md", ROOT / "docs/cluster.md"])
def test_the_code_on_a_page_runs(page, tmp_path):
    commands = [line.partition("#")[0].split() for block in _blocks(page, "sh") for line in block.splitlines()]
    calls = [f"assert main({command[1:]}) == 0" for command in commands if command[0] == "vecenv"]
    code = "\n".join([*_blocks(page, "python"), "from vecenv._cli import main", *calls, "print('the end')"])
    assert run_script(tmp_path, code).stdout.endswith("the end\n")


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            assert anchor in [
                re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")
                for title in re.findall("^#+ (.*)", path.read_text("utf-8"), re.M)
            ]


@pytest.mark.parametrize(
    ("name", "arguments", "printed", "written"),
    [
        ("quickstart", [2048], "Mean return of the loaded policy", "quickstart/manifest.json"),
        ("collector", [], "policy version 1", "fragments/31.zip"),
        ("hooks", [], "widest_angle", "hooks/videos/*.gif"),
        ("distributed", [2048], "ep_rew_mean", "distributed/vec_normalize.pkl"),
    ],
    ids=["quickstart", "collector", "hooks", "distributed"],
)
@pytest.mark.first_stage(name=["quickstart"])
def test_an_example_runs(name, arguments, printed, written, tmp_path):
    assert printed in run_script(tmp_path, (ROOT / f"examples/{name}.py").read_text("utf-8"), *arguments).stdout
    assert list((tmp_path / "runs").glob(written))


@pytest.mark.timeout(520)
@pytest.mark.extended
def test_the_benchmarks_run_in_quick_mode(tmp_path):
    run_script(
        tmp_path,
        f"import os, runpy; os.chdir({str(ROOT)!r}); runpy.run_module('benchmarks', None, '__main__', True)",
        "--quick",
        "--out",
        tmp_path,
        timeout=500,
    )
    results = json.loads((tmp_path / "results.json").read_text("utf-8"))
    medians = [row["median"] for table in results["tables"].values() for row in table.values()]
    assert medians and all(map(math.isfinite, [*medians, *(target["value"] for target in results["targets"])]))
    assert (tmp_path / "throughput.png").exists()


@pytest.mark.extended
def test_the_code_passes_mypy_as_a_user_would_run_it(tmp_path):
    installed_copy(tmp_path / "site")
    for page in PAGES:
        (tmp_path / f"page_{page.stem.replace('-', '_')}.py").write_text("\n".join(_blocks(page, "python")))
    # The pages use none of these directly, and they are most of what mypy would read.
    unread = "torch.*,ray.*,pandas.*,matplotlib.*,onnx.*,numba.*,scipy.*,rich.*,sqlalchemy.*,IPython.*"
    settings = f"[mypy]\nignore_missing_imports = True\n[mypy-{unread}]\nfollow_imports = skip\n"
    (tmp_path / "mypy.ini").write_text(settings + "follow_imports_for_stubs = True\n")
    command = [sys.executable, "-m", "mypy", *tmp_path.glob("*.py"), *ROOT.glob("examples/*.py")]
    environment = {**os.environ, "PYTHONPATH": str(tmp_path / "site")}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=290)
    assert result.returncode == 0, result.stdout


def test_the_api_reference_is_that_of_the_source():
    assert runpy.run_path(str(ROOT / ".ci/write_api.py"))["page"]() == (ROOT / "docs/api.md").read_text("utf-8")


@pytest.mark.extended
def test_the_commands_for_resuming_and_sweeping(tmp_path):
    [script] = _blocks(ROOT / "docs/sweeps.md", "py")
    (tmp_path / "train.py").write_text(script.replace("50_000", "64"))
    blocks = _blocks(ROOT / "docs/resume.md", "bash")[0], _blocks(ROOT / "docs/sweeps.md", "bash")[0]
    for line in "".join(blocks).replace("--seeds 5", "--seeds 1").splitlines():
        _python(tmp_path, "-m", *line.partition("#")[0].split())
    assert (tmp_path / "runs/job/manifest.json").exists() and "learning_rate=" in (tmp_path / "report.html").read_text()


# Importing it here would patch Gymnasium for every later test.
needs_zoo = pytest.mark.skipif(not importlib.util.find_spec("rl_zoo3"), reason="rl_zoo3 is not installed")


@needs_zoo
@pytest.mark.extended
def test_under_the_zoo_environments_still_share_workers(tmp_path):
    code = """
import rl_zoo3, vecenv
from vecenv._engine.placement import usable_cores
with vecenv.make_vec_env("CartPole-v1", 2 * usable_cores(), vec_env_cls=vecenv.SubprocVecEnv) as venv:
    print(venv.num_envs / len(venv.processes))
"""
    assert run_script(tmp_path, code).stdout == "2.0\n"


@needs_zoo
@pytest.mark.extended
def test_the_zoo_recipe(tmp_path):
    [commands] = _blocks(ROOT / "docs/recipes.md", "bash")
    printed = [_python(tmp_path, "-m", *line.split()) for line in commands.splitlines()]
    expected = ["vecenv: PPO: fused path", "Episode Reward", "Mean return"]
    assert all(text in output for text, output in zip(expected, printed, strict=True))


@needs_zoo
@pytest.mark.extended
@pytest.mark.parametrize(
    ("algorithm", "env_id"), [("dqn", "CartPole-v1"), ("tqc", "Pendulum-v1"), ("ppo_lstm", "CartPoleNoVel-v1")]
)
def test_the_zoos_other_algorithms_train_fused_and_play(algorithm, env_id, tmp_path):
    run, chosen = (
        ["-m", "vecenv", "run", "--fused", "-m"],
        ["--algo", algorithm, "--env", env_id, "-f", "logs", "-n", "256"],
    )
    changes = ["-params", "learning_starts:200"] * (algorithm != "ppo_lstm")
    assert ": fused path." in _python(tmp_path, *run, "rl_zoo3.train", *chosen, *changes)
    assert "Episode Reward" in _python(tmp_path, *run, "rl_zoo3.enjoy", *chosen, "--no-render")


@pytest.mark.extended
def test_the_optuna_recipe_goes_on_where_it_stopped(tmp_path):
    [script], counts = _blocks(ROOT / "docs/recipes.md", "py"), []
    for n_trials in (2, 6):
        (tmp_path / "search.py").write_text(script.replace("N_PROCESSES = 6,", f"N_PROCESSES = {n_trials},"))
        output = _python(tmp_path, "search.py")
        counts.append(
            (int(re.search(r"(\d+) trials\.", output)[1]), len(re.findall(r"Trial \d+ (?:finished|pruned)", output)))
        )
    (first, _), (total, new) = counts
    assert first >= 2 and total >= 6 and new == total - first


@pytest.mark.extended
def test_the_notebook_recipe(tmp_path):
    [cell] = [block for block in _blocks(ROOT / "docs/recipes.md", "python") if "StayCentered" in block]
    assert run_cell(tmp_path, f"{cell}\nprint(model.num_timesteps)") == "512\n"


@pytest.mark.extended
def test_the_job_files_are_well_formed():
    import yaml
    from ray.runtime_env import RuntimeEnv

    [job], [slurm] = (_blocks(ROOT / "docs/cluster.md", language) for language in ("yaml", "bash"))
    assert RuntimeEnv(**yaml.safe_load(job)).working_dir() == "."
    for script in (slurm, *_blocks(ROOT / "docs/resume.md", "bash"), *_blocks(ROOT / "docs/sweeps.md", "bash")):
        assert subprocess.run(["bash", "-n"], input=script, text=True, timeout=10).returncode == 0
