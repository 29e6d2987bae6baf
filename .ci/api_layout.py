"""Run this before Zensical. mkdocstrings cannot read `package-dir`, so it is shown the four folders as installed."""

import shutil
from pathlib import Path

ROOT = Path(__file__).parents[1]

package = ROOT / "build/api/vecenv"
shutil.rmtree(package, ignore_errors=True)
for name in ("vecenv", "wrappers", "serialize", "rollout"):
    ignored = shutil.ignore_patterns("__pycache__", "*.so", "*.pyd")
    shutil.copytree(ROOT / name, package / name.removeprefix("vecenv"), ignore=ignored)
