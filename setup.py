"""Builds the normalization kernel where there is a C compiler. Everything else is in pyproject.toml."""

import sys

from setuptools import Extension, setup

# A fused multiply-add rounds once where NumPy rounds twice.
flags = (
    ["/fp:strict"] if sys.platform == "win32" else ["-O3", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"]
)
setup(
    ext_modules=[
        Extension(
            "vecenv.wrappers._transforms._kernel",
            ["wrappers/_transforms/_kernel.c"],
            extra_compile_args=flags,
            optional=True,
        )
    ]
)
