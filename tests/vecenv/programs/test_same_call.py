"""A call of `learn` only goes on if it is the one that was saved."""

import json
import zipfile

import pytest

from tests.conftest import linux_only
from tests.vecenv.programs.test_files import launch

pytestmark = linux_only
PROGRAM = """
    from stable_baselines3.common.torch_layers import FlattenExtractor
    from stable_baselines3.common.utils import set_random_seed
    from stable_baselines3.common.vec_env import VecEnvWrapper
    import argparse
    args = argparse.Namespace(rate=0.01, steps=4)

    def scaled(observations):
        return observations * 2

    class Extractor(FlattenExtractor):
        def forward(self, observations):
            return scaled(observations) + 1

    class Shaping(VecEnvWrapper):
        def reset(self):
            return self.venv.reset()

        def step_wait(self):
            observations, rewards, dones, infos = self.venv.step_wait()
            return observations, rewards - 3, dones, infos

    class Decay(BaseCallback):
        def _on_step(self):
            self.model.ent_coef *= 0.5
            return True

    set_random_seed(0)
    A2C("MlpPolicy", "CartPole-v1", policy_kwargs=dict(features_extractor_class=Extractor)).save("first")
    model = A2C("MlpPolicy", Shaping(make_vec_env("CartPole-v1", seed=1)), lambda left: left * args.rate, 2,
                policy_kwargs=dict(features_extractor_class=Extractor))
    pass
    model.learn(args.steps, Decay())
    print("score", 1)
"""
REFUSED = {
    ("seed(0)", "seed(5)"): "torch_seed was 0 and is now 5",
    ("seed=1", "seed=2"): "env_seeds was [1] and is now [2]",
    ("pass", "model.set_parameters('first')"): "it starts from other weights",
    ("+ 1", "+ 4"): "the code of Extractor.forward has changed",
    ("* 2", "* 5"): "the code of scaled has changed",
    ("- 3", "- 4"): "the code of Shaping.step_wait has changed",
    ("*= 0.5", "*= 0.6"): "the code of Decay._on_step has changed",
    ("(BaseCallback):", "(BaseCallback):\n        def _on_rollout_end(self): 1"): "the methods of Decay",
    ("left * args", "left ** args"): "the code of model.<lambda> has changed",
    ("rate=0.01", "rate=0.02"): "learning_rate gave 0.005 where it now gives 0.01, after a change of args.rate",
}


@pytest.mark.extended
def test_each_edit_is_refused_by_name_and_the_top_level_is_free(tmp_path):
    launch(tmp_path, PROGRAM)
    for edit, reason in REFUSED.items():
        assert reason in launch(tmp_path, PROGRAM.replace(*edit), status=1).stderr
    rounded = "model.policy.action_net.weight.data += 1e-6  # as on another machine"
    longer = PROGRAM.replace("steps=4", "steps=8").replace('"score", 1', '"other", 2').replace("pass", rounded)
    assert "goes on from step 4" in launch(tmp_path, longer, status=0).stderr


@pytest.mark.parametrize("kill", [9, 11, "after 1"])
@pytest.mark.first_stage(kill=[11])
def test_a_script_that_only_runs_the_stages_that_are_left(kill, tmp_path):
    code = """
        venv, done = make_vec_env("CartPole-v1", seed=0), len(list(Path("out").glob("*.zip")))
        model = A2C.load(f"out/{done - 1}", venv) if done else new_model(venv)
        for stage in range(done, 4):
            model.learn(4, Steps(), reset_num_timesteps=False).save(f"out/{stage}")
            print(stage, file=open("rows", "a"), flush=True)
            may_die(f"after {stage}")
    """
    for each in (kill, None, None):
        launch(tmp_path, code, each)
    steps = [json.loads(zipfile.ZipFile(tmp_path / f"out/{k}.zip").read("data"))["num_timesteps"] for k in range(4)]
    assert steps == [4, 8, 12, 16] and (tmp_path / "rows").read_text() == "0\n1\n2\n3\n"


@pytest.mark.extended
def test_sigterm_is_not_swallowed_and_the_scripts_handler_runs_after_the_save(tmp_path):
    code = """
        signal.signal(signal.SIGTERM, lambda *_: print(A2C.load("job/model.pkl").num_timesteps, flush=True))
        try:
            new_model().learn(99, Steps(lambda step: step == 5 and os.kill(os.getpid(), signal.SIGTERM)))
        except:
            pass
    """
    assert launch(tmp_path, code, status=143).stdout == "6\n"
