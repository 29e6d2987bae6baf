"""Speed and memory, as ratios against peers in the same run. Run `python -m benchmarks --help`."""
