"""How much of the cores that this process may use goes to other programs, or to the host of a virtual machine."""

import os
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path


def _seconds_by_others(own_processes: Iterable[int]) -> float:
    """A running total, whose differences alone have a meaning."""
    cores, ticks = {f"cpu{core}" for core in os.sched_getaffinity(0)}, 0
    for line in Path("/proc/stat").read_text().splitlines():
        if (name := line.partition(" ")[0]) in cores:
            user, nice, system, _, _, _, _, stolen = map(int, line.split()[1:9])
            ticks += user + nice + system + stolen
        elif not name.startswith("cpu"):
            break
    for pid in own_processes:
        with suppress(OSError):
            ticks -= sum(map(int, Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[11:13]))
    return ticks / os.sysconf("SC_CLK_TCK") - time.process_time()


class Load:
    """Linux only. It reads as 0 where /proc is hidden."""

    def __init__(self, own_processes: Iterable[int] = ()) -> None:
        self._since, self._total = 0.0, 0.0
        self.read(own_processes)

    def read(self, own_processes: Iterable[int] = ()) -> float:
        """Return the number of cores that others have used on average, since the last reading."""
        before, since, self._since = self._total, self._since, time.monotonic()
        with suppress(OSError, ValueError):
            self._total = _seconds_by_others(own_processes)
        return max(self._total - before, 0) / max(self._since - since, 1e-3)
