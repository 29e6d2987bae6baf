"""Compiled kernels are used again only with the source and the processor that they were made for."""

import pytest

from tests.oracle import installed_copy, run_script

_KERNELS = {
    "callee": "from .compiling import Real, kernel\n@kernel(Real)\ndef inner(x):\n    return x + 1\n",
    "caller": "from .callee import *\n@kernel(Real)\ndef outer(x):\n    return 2 * inner(x)\n",
}


@pytest.fixture
def fused(tmp_path, monkeypatch):
    """The folder of the kernels in an installed copy, with two more kernels in it."""
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))
    installed_copy(tmp_path)
    for name, source in _KERNELS.items():
        (tmp_path / f"vecenv/_algorithms/fused/kernels/{name}.py").write_text(source)
    return tmp_path / "vecenv/_algorithms/fused/kernels"


def _run(folder):
    """Return the kernel's result, and whether it was compiled."""
    result = run_script(
        folder, "from vecenv._algorithms.fused.kernels.caller import outer; print(outer(1))", fresh=True
    )
    return float(result.stdout), "is compiling" in result.stderr


@pytest.mark.extended
def test_other_source_another_processor_and_damage_each_cost_one_compilation(fused, tmp_path, monkeypatch):
    assert [_run(tmp_path), _run(tmp_path)] == [(4, True), (4, False)]
    assert {path.suffix for path in fused.rglob("*") if path.is_file()} <= {".py", ".pyc"}
    emptied, flipped = tmp_path.glob("cache/vecenv/*/*")
    emptied.write_bytes(b"")
    content = bytearray(flipped.read_bytes())
    content[len(content) // 2] ^= 1
    flipped.write_bytes(content)
    assert [_run(tmp_path), _run(tmp_path)] == [(4, True), (4, False)]
    (fused / "callee.py").write_text(_KERNELS["callee"].replace("+ 1", "+ 10"))
    assert _run(tmp_path) == (22, True)

    other_processor = "import llvmlite.binding as llvm; llvm.get_host_cpu_name = lambda: 'generic'\n"
    said = run_script(tmp_path, f"{other_processor}import vecenv._algorithms.fused.kernels.caller", fresh=True).stderr
    assert "is compiling" in said and _run(tmp_path) == (22, False)


def test_a_cache_that_cannot_be_written_costs_a_compilation(fused, tmp_path):
    (tmp_path / "cache").touch()
    result = run_script(
        tmp_path, "from vecenv._algorithms.fused.kernels.caller import outer; print(outer(1))", fresh=True
    )
    assert result.stdout == "4.0\n" and result.stderr.count("Set NUMBA_CACHE_DIR") == 1
