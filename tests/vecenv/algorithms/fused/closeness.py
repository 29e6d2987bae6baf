"""Comparison with stock SB3, up to rounding."""

from collections.abc import Mapping
from numbers import Real

import numpy as np

import vecenv
from tests.vecenv.algorithms.models import build, classes, outcome, plain


def assert_close(ours, theirs, where="value"):
    """Floats may differ by a thousandth of the largest among them. All else is equal."""
    if isinstance(theirs, Mapping):
        assert set(ours) == set(theirs), where
        for key in theirs:
            if not (key == "t" and where.endswith("['episode']")):
                assert_close(ours[key], theirs[key], f"{where}[{key!r}]")
    elif isinstance(theirs, list | tuple) or getattr(theirs, "dtype", None) == np.dtype(object):
        assert len(ours) == len(theirs), where
        for position, pair in enumerate(zip(ours, theirs)):
            assert_close(*pair, f"{where}[{position}]")
    elif isinstance(theirs, np.ndarray | np.generic | Real):
        assert np.shape(ours) == np.shape(theirs), where
        assert not isinstance(theirs, np.ndarray) or ours.dtype == theirs.dtype, where
        floats = np.asarray(theirs).dtype.kind == "f"
        tolerance = 1e-3 * np.nan_to_num(np.abs(theirs)).max(initial=0) + 2e-6 if floats else 0
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance, err_msg=where)
    else:
        assert ours == theirs, where


def assert_runs_like_stock(name, script=lambda model: model.learn(24), layers=lambda venv: venv, **options):
    """Run `script` on SB3's class and on ours with `fused=True`. It returns the model, or anything else to compare."""
    results = []
    for kind, extra in zip(classes(name), ({}, {"fused": True})):
        model = build(kind, backend=lambda env_fns: layers(vecenv.DummyVecEnv(env_fns)), **options, **extra)
        returned = script(model)
        gradients = {key: parameter.grad for key, parameter in model.policy.named_parameters()}
        results.append([outcome(model), plain(gradients), None if returned is model else plain(returned)])
    assert_close(results[1], results[0])
