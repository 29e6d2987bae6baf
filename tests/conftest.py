import os
from contextlib import ExitStack
from functools import partial

import hypothesis
import pytest
import torch

import vecenv
from vecenv._engine.ray.session import RaySession

os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
torch.set_num_threads(1)  # the tests run in parallel
hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("seeded")

BACKENDS = {
    "dummy": vecenv.DummyVecEnv,
    "subproc": vecenv.SubprocVecEnv,
    "fork": partial(vecenv.SubprocVecEnv, start_method="fork"),
    "packed": partial(vecenv.SubprocVecEnv, start_method="fork", n_workers=2),
    "caller": partial(vecenv.SubprocVecEnv, start_method="fork", n_workers=1, step_in_caller=True),
    "spawn": partial(vecenv.SubprocVecEnv, start_method="spawn"),
    "ray": partial(vecenv.RayVecEnv, n_workers=2),
}


def on(*names):
    """Run a test on these backends only."""
    return pytest.mark.parametrize("backend", names, indirect=True)


@pytest.fixture(scope="session")
def local_ray():
    """Keeps one private Ray running between tests."""
    session = RaySession(None, 0, 0, None)
    yield session.ray
    session.close()


@pytest.fixture(params=["dummy", "subproc", "packed", "caller", "ray"])
def backend(request):
    """Builds vector environments, and closes them after the test."""
    if request.param == "ray":
        request.getfixturevalue("local_ray")
    with ExitStack() as stack:
        yield lambda env_fns, **options: stack.enter_context(BACKENDS[request.param](env_fns, **options))
