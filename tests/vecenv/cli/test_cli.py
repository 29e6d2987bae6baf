import json

import pytest
from stable_baselines3 import PPO

import vecenv
from tests.oracle import ROOT, run_script
from tests.serialize.legacy.old_files import age_archive
from vecenv._cli import main
from vecenv.serialize import load_policy


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    folder = tmp_path_factory.mktemp("agent")
    model = PPO(
        "MlpPolicy", vecenv.VecFrameStack(vecenv.VecNormalize(vecenv.make_vec_env("CartPole-v1")), 2), n_steps=64
    ).learn(64)
    age_archive(folder / "model.zip", model)
    model.get_vec_normalize_env().save(folder / "vecnormalize.pkl")
    return folder


def run(capsys, *arguments):
    assert main(list(map(str, arguments))) == 0, capsys.readouterr().err
    return capsys.readouterr().out


@pytest.mark.extended
def test_convert_inspect_evaluate_and_export(agent, tmp_path, capsys):
    run(capsys, "convert", agent, tmp_path / "run")
    assert PPO.load(tmp_path / "run/model.pkl").num_timesteps == 64
    assert "environment -> VecNormalize -> VecFrameStack(2, 'last')" in run(capsys, "inspect", tmp_path / "run")
    report = json.loads(run(capsys, "inspect", tmp_path / "run", "--json"))
    assert (report["algorithm"], [layer["type"] for layer in report["layers"]]) == ("ppo", ["normalize", "frame_stack"])
    assert list(report["layers"][1]) == ["type", "n_stack", "n_offset", "channels_order"]
    assert report["statistics"]["obs_rms"]["mean"] == load_policy("auto", agent).vec_normalize.obs_rms.mean.tolist()
    score = run(capsys, "evaluate", agent, "--env", "CartPole-v1", "--episodes", 2)
    assert score.startswith("Mean return")
    assert run(capsys, "evaluate", tmp_path / "run", "--env", "tests.envs:cartpole", "--episodes", 2) == score
    pytest.importorskip("imageio_ffmpeg"), pytest.importorskip("onnxscript")
    assert (
        run(capsys, "evaluate", agent, "--env", "CartPole-v1", "--episodes", 2, "--gif", tmp_path / "play.gif") == score
    )
    assert (tmp_path / "play.gif").read_bytes().startswith(b"GIF8")
    run(capsys, "export", tmp_path / "run", tmp_path / "policy.onnx")
    assert b"next_history" in (tmp_path / "policy.onnx").read_bytes()
    assert run(capsys, "evaluate", tmp_path / "policy.onnx", "--env", "CartPole-v1", "--episodes", 2) in score
    assert "VecNormalize" not in run(capsys, "inspect", agent, "--no-statistics")


@pytest.mark.parametrize("env_id", ["CartPole-v1", "tests.envs:Counter"])
@pytest.mark.first_stage(env_id=["CartPole-v1"])
def test_tune_prints_code_that_runs(env_id, capsys):
    table, *_, code = run(capsys, "tune", env_id, "-n", 3, "--seconds", 0.05).split("\n\n")
    exec(code, names := {})
    with names["venv"] as venv:
        assert len(venv.reset()) == 3
        assert type(venv).__name__ in table.splitlines()[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("inspect nowhere", "does not exist"),
        (f"inspect {ROOT}/LICENSE", "LICENSE cannot be read"),
        ("tune Nope-v0", "module:function"),
        ("tune tests.envs:nope", "no function 'nope'"),
        ("evaluate {agent} --env Pendulum-v1", "shape"),
        ("convert {agent} {agent}", "overwritten"),
    ],
)
def test_a_mistake_gives_one_line(agent, arguments, message, capsys):
    assert main(arguments.format(agent=agent).split()) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert message in line


def test_help_imports_nothing_heavy(tmp_path):
    code = """
        from vecenv._cli import main
        try:
            main(["--help"])
        except SystemExit:
            print({"torch", "numpy", "gymnasium"} & set(sys.modules))
    """
    assert run_script(tmp_path, code, fresh=True).stdout.endswith("set()\n")
