import os
import signal
import sys
from contextlib import ExitStack
from functools import partial

import hypothesis
import pytest
import torch

import vecenv
from vecenv._auto import auto_backend
from vecenv._engine.ray.session import RaySession
from vecenv._platform import LINUX

os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
torch.set_num_threads(1)  # the tests run in parallel
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts its background jobs with Ctrl-C ignored
hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("seeded")

WINDOWS = sys.platform == "win32"
posix_only = pytest.mark.skipif(WINDOWS, reason="Windows has no fork, and no signals but Ctrl-C")
linux_only = pytest.mark.skipif(not LINUX, reason="needs /proc, affinity or prctl")
#: The quickest way to start workers here.
QUICKEST = "spawn" if WINDOWS else "fork"
START_METHODS = [pytest.param("forkserver", marks=posix_only), pytest.param("fork", marks=posix_only), "spawn"]
BACKENDS = {
    "dummy": vecenv.DummyVecEnv,
    "subproc": vecenv.SubprocVecEnv,
    "fork": partial(vecenv.SubprocVecEnv, start_method="fork"),
    "packed": partial(vecenv.SubprocVecEnv, start_method=QUICKEST, n_workers=2),
    "caller": partial(vecenv.SubprocVecEnv, start_method=QUICKEST, n_workers=1, step_in_caller=True),
    "auto": auto_backend,
    "spawn": partial(vecenv.SubprocVecEnv, start_method="spawn"),
    "ray": partial(vecenv.RayVecEnv, n_workers=2),
}


def on(*names):
    """Run a test on these backends only."""
    return pytest.mark.parametrize("backend", names, indirect=True)


@pytest.fixture(scope="session")
def local_ray():
    """Keeps one private Ray running between tests."""
    pytest.importorskip("ray")
    session = RaySession(None, 0, 0, None)
    yield session.ray
    session.close()


@pytest.fixture(params=["dummy", "subproc", "packed", "caller", "ray"])
def backend(request):
    """Builds vector environments, and closes them after the test."""
    if request.param == "fork" and WINDOWS:
        pytest.skip("Windows has no fork")
    if request.param == "ray":
        request.getfixturevalue("local_ray")
    with ExitStack() as stack:
        yield lambda env_fns, **options: stack.enter_context(BACKENDS[request.param](env_fns, **options))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Thin out the tests that run on several backends.

    Only two backends take part in the quick subset. Actors and spawned workers take seconds to start, so on those a
    test runs once, or once for each kind of fault, and its other rows are slow tests.
    """
    seen = set()
    for item in items:
        params = item.callspec.params if hasattr(item, "callspec") else {}
        name = params.get("backend")
        if name not in (None, "dummy", "subproc"):
            item.own_markers = [mark for mark in item.own_markers if mark.name != "quick"]
        if name in ("ray", "spawn"):
            if (key := (item.function, name, params.get("fault"))) in seen:
                item.add_marker(pytest.mark.slow)
            seen.add(key)
