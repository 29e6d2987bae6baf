"""Comparison with stock SB3, bit for bit."""

import copy
import os
import shutil
import subprocess
import sys
import textwrap
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from tests.script_server import run_forked

ROOT = Path(__file__).parents[1]


def assert_same(ours, theirs, where="value"):
    """Equal in type, dtype, shape and every bit. Monitor's wall clock is left out."""
    if isinstance(theirs, Mapping):
        assert list(ours) == list(theirs), where
        for key in theirs:
            if not (key == "t" and where.endswith("['episode']")):
                assert_same(ours[key], theirs[key], f"{where}[{key!r}]")
        return
    assert type(ours) is type(theirs), where
    if isinstance(theirs, list | tuple):
        assert len(ours) == len(theirs), where
        for position, pair in enumerate(zip(ours, theirs)):
            assert_same(*pair, f"{where}[{position}]")
    elif isinstance(theirs, np.ndarray | np.generic):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), where
        assert ours.tobytes() == theirs.tobytes(), f"{where}: {ours} != {theirs}"
    else:
        assert ours == theirs, where


def play(venv, n_steps, keep=lambda result: result):
    """Everything that `venv` returns for fixed seeds and actions. Nothing is copied, so reuse would show."""
    space = copy.deepcopy(venv.action_space)
    space.seed(0)
    venv.seed(3)
    results = [keep(venv.reset())]
    for _ in range(n_steps):
        results.append(keep(venv.step(np.array([space.sample() for _ in range(venv.num_envs)]))))
    return results


def statistics_of(normalizer):
    observed = normalizer.obs_rms if normalizer.norm_obs else {}
    parts = {**(observed if isinstance(observed, dict) else {"obs": observed}), "returns": normalizer.ret_rms}
    return {key: copy.deepcopy(vars(part)) for key, part in parts.items()}


def weights_of(model):
    return {name: tensor.cpu().numpy().copy() for name, tensor in model.policy.state_dict().items()}


def run_script(folder, code, *args, timeout=120, check=True, threads=1, fresh=False):
    """Run `code` as a user's script in `folder`, where it can import `tests.envs`.

    :param fresh: use a new interpreter, for a test of what is imported or of how a process starts.
    """
    script = Path(folder, "script.py")
    script.write_text(f"import sys; sys.path.append({str(ROOT)!r})\n{textwrap.dedent(code)}")
    command, environment = [*map(str, (script, *args))], {**os.environ, "OMP_NUM_THREADS": str(threads)}
    if fresh or threads > 1 or sys.platform != "linux":
        options = {"env": environment, "capture_output": True, "text": True, "timeout": timeout}
        result = subprocess.run([sys.executable, *command], cwd=folder, **options)
    else:
        result = run_forked(command, folder, environment, timeout)
    assert result.returncode == 0 or not check, result.stderr
    return result


def installed_copy(site):
    """Lay the four folders out in `site` as an installation does, for tools that cannot read `package-dir`."""
    for name in ("vecenv", "wrappers", "serialize", "rollout"):
        shutil.copytree(
            ROOT / name, site / "vecenv" / name.removeprefix("vecenv"), ignore=shutil.ignore_patterns("__pycache__")
        )


def run_cell(folder, code):
    """Run `code` in a notebook's kernel, and return what it printed."""
    from jupyter_client.manager import KernelManager

    manager = KernelManager(transport="ipc", ip=str(folder / "k"), connection_file=str(folder / "kernel.json"))
    manager.start_kernel(cwd=str(folder))
    client, printed = manager.client(), []
    try:
        client.start_channels()
        client.wait_for_ready(60)
        code = f"import sys; sys.path.append({str(ROOT)!r})\n{code}"
        reply = client.execute_interactive(
            code, timeout=120, output_hook=lambda message: printed.append(message["content"])
        )
    finally:
        client.stop_channels()
        manager.shutdown_kernel()
    assert reply["content"]["status"] == "ok", reply["content"]
    return "".join(part["text"] for part in printed if part.get("name") == "stdout")
