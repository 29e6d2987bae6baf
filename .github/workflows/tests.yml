name: Tests
on: [push, pull_request]
permissions:
  contents: read
jobs:
  tests:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - if: runner.os == 'Linux'
        run: |
          pip install torch==2.13.0 -e ".[test,docs]"
          ruff check .
          ruff format --check .
          mypy
          zensical build --strict
          pytest -n 2
          pytest -n 2 -m extended
      - if: runner.os != 'Linux'
        run: pip install torch==2.13.0 -e ".[progress,zoo,lz4]" sb3-contrib hypothesis joblib psutil pytest pytest-timeout
      - if: runner.os != 'Linux'
        run: pytest -m quick
