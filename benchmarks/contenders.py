"""vecenv and its peers, each set up to step the same environments."""

import mmap
import multiprocessing
import warnings
from contextlib import ExitStack, closing

import gymnasium as gym
from stable_baselines3.common import env_util
from stable_baselines3.common import vec_env as sb3
from stable_baselines3.common.monitor import Monitor

import vecenv
from benchmarks.timing import stepper
from benchmarks.workloads import PONG_BY_ID, pong

SB3 = {"SB3 DummyVecEnv": sb3.DummyVecEnv, "SB3 SubprocVecEnv": sb3.SubprocVecEnv}
OURS = {"vecenv DummyVecEnv": vecenv.DummyVecEnv, "vecenv SubprocVecEnv": vecenv.SubprocVecEnv, "vecenv auto": "auto"}


def make(name, factory, n_envs, layers=False, **options):
    """Build one of `SB3` or `OURS`. The layers are 4 frames, and normalization unless these are images."""
    library, build = (sb3, env_util.make_vec_env) if name in SB3 else (vecenv, vecenv.make_vec_env)
    factory, arguments = PONG_BY_ID if factory is pong else (factory, {})
    venv = build(factory, n_envs, 0, vec_env_cls={**SB3, **OURS}[name], vec_env_kwargs=options, **arguments)
    if layers:
        venv = library.VecFrameStack(venv, 4)
        if len(venv.observation_space.shape or ()) < 3:
            venv = library.VecNormalize(venv)
    return venv


def timed(stack, venv):
    """The timing function of an SB3-style vector environment, which `stack` will close."""
    stack.callback(venv.close)
    venv.reset()
    return stepper(venv.step, venv.action_space, venv.num_envs)


def _bare_step(stack, factory, n_envs):
    """Steps and resets, and nothing else. Every Python contender has SB3's Monitor on, so this has too."""
    envs = [stack.enter_context(Monitor(factory())) for _ in range(n_envs)]
    for seed, env in enumerate(envs):
        env.reset(seed=seed)

    def step(actions):
        for env, action in zip(envs, actions):
            result = env.step(action)
            if result[2] or result[3]:
                env.reset()

    return step


def bare_loop(stack, factory, n_envs):
    return stepper(_bare_step(stack, factory, n_envs), factory().action_space, n_envs)


def lockstep(stack, factory, n_envs):
    """A bare loop on each of two cores, which only wait for each other: the best that any blocking step() can do."""
    context = multiprocessing.get_context("fork")
    wake, turns = context.Semaphore(0), memoryview(mmap.mmap(-1, 256)).cast("q")
    space = factory().action_space

    def second_half():
        space.seed(1)
        step, actions = _bare_step(ExitStack(), factory, n_envs // 2), [space.sample() for _ in range(997 + n_envs)]
        while wake.acquire():
            while turns[0] >= 0:
                if turns[0] > turns[16]:
                    step(actions[turns[0] % 997 :][: n_envs // 2])
                    turns[16] += 1

    def step(actions):
        turns[0] += 1
        first_half(actions)
        while turns[16] < turns[0]:
            pass

    def run(seconds):
        turns[0] = turns[16]
        wake.release()
        rate = timer(seconds)
        turns[0] = -1
        return rate

    (helper := context.Process(target=second_half, daemon=True)).start()
    stack.callback(helper.join)
    stack.callback(helper.kill)
    first_half, timer = _bare_step(stack, factory, n_envs // 2), stepper(step, space, n_envs)
    return run


def gymnasium(stack, kind, factory, n_envs):
    envs = stack.enter_context(
        closing(kind([lambda: Monitor(factory())] * n_envs, autoreset_mode=gym.vector.AutoresetMode.SAME_STEP))
    )
    envs.reset(seed=0)
    return stepper(envs.step, envs.single_action_space, n_envs)


def gymnasium_view(stack, name, factory, n_envs):
    envs = stack.enter_context(closing(vecenv.GymnasiumVectorEnv(make(name, factory, n_envs))))
    envs.reset(seed=0)
    return stepper(envs.step, envs.single_action_space, n_envs)


def envpool(stack, task, n_envs):
    import envpool

    options = {"stack_num": 1, "repeat_action_probability": 0.25} if task.startswith("Pong") else {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        envs = stack.enter_context(closing(envpool.make_gymnasium(task, num_envs=n_envs, **options)))
        envs.reset()
        return stepper(envs.step, envs.action_space, n_envs)


def tianshou(stack, factory, n_envs):
    from tianshou.env import ShmemVectorEnv

    envs = stack.enter_context(closing(ShmemVectorEnv([lambda: Monitor(factory())] * n_envs)))
    envs.reset()

    def step(actions):
        _, _, terminated, truncated, _ = envs.step(actions)
        if (done := terminated | truncated).any():
            envs.reset(done.nonzero()[0])

    return stepper(step, envs.get_env_attr("action_space")[0], n_envs)
