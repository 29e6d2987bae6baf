"""One run's process, as the sweep sees it."""

import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import filelock

from vecenv._files.secrets import Secrets
from vecenv._platform import THREAD_VARIABLES
from vecenv._programs.installing import environment_with, resume_choices
from vecenv._programs.sweep import records
from vecenv._programs.sweep.claim import Claim
from vecenv._programs.sweep.project import Project, keep_what_was_written

_TERMINATED = 128 + signal.SIGTERM, -signal.SIGTERM


class Job:
    def __init__(self, label: str, assignment: records.Assignment, program: Sequence[str]) -> None:
        """:param program: what would follow `python`."""
        self._program = program
        self.label, self.assignment, self.folder = label, assignment, Path(assignment.folder)
        self.claim = Claim(self.folder)
        self._process: subprocess.Popen[bytes] | None = None
        self._was_stopped = False

    @property
    def record(self) -> records.RunRecord:
        return records.read(self.folder / records.RUN)

    @property
    def status(self) -> records.Status:
        return records.read(self.folder / records.STATUS)

    @property
    def is_done(self) -> bool:
        record, n_episodes = self.record, self.assignment.n_episodes
        is_scored = not n_episodes or n_episodes == (record.get("score") or {"episodes": 0})["episodes"]
        return record.get("state") == "finished" and is_scored

    def has_a_process(self) -> bool:
        """As that of a sweep which was killed has, until it has saved."""
        if not (self.folder / "calls").is_dir():
            return False
        try:
            with filelock.FileLock(self.folder / "calls" / ".lock", timeout=0):
                return False
        except filelock.Timeout:
            return True

    def start(self, project: Project, fused: bool, n_threads: int, ignore: Sequence[str]) -> None:
        if self.record.get("state") == "failed":
            (self.folder / records.ACCESSES).unlink(missing_ok=True)
        for name in (records.STATUS, records.STOP):
            (self.folder / name).unlink(missing_ok=True)
        records.write(self.folder / records.RUN, {"state": "unfinished"})
        work = project.lay_out(self.folder)
        choices = {"fused": fused, "is_unedited": True, "sweep": asdict(self.assignment)}
        variables = {"MPLBACKEND": "Agg", **os.environ, "PYTHONUNBUFFERED": "1", "PWD": str(work)}
        if path := variables.get("PYTHONPATH"):
            variables["PYTHONPATH"] = os.pathsep.join(map(project.name_for_a_run, path.split(os.pathsep)))
        variables |= dict.fromkeys(THREAD_VARIABLES, str(n_threads))
        variables |= environment_with(choices | resume_choices(self.folder, ignore), variables)
        command = [sys.executable, *map(project.name_for_a_run, self._program)]
        with (self.folder / records.OUTPUT).open("ab") as output:
            streams = subprocess.DEVNULL, output, subprocess.STDOUT
            # In a session of its own, it gets no Ctrl-C, which the program would take for its own.
            self._process = subprocess.Popen(
                command, -1, None, *streams, cwd=work, env=variables, start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )  # fmt: skip

    def is_running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def stop(self) -> None:
        """Have it save and exit."""
        self._was_stopped = True
        if os.name == "nt":
            (self.folder / records.STOP).touch()
        elif self._process:
            self._process.terminate()

    def kill(self) -> None:
        """And whatever it has started."""
        if self._process:
            self._process.kill()
            with suppress(OSError, AttributeError):  # they have all ended, or this is Windows
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def finish(self) -> records.RunRecord:
        """Record how the process has ended, and let go of the run."""
        assert self._process is not None
        self.kill()
        code, status = self._process.returncode, self.status
        record: records.RunRecord = {"state": "failed", "steps": status.get("steps", 0)}
        if code in _TERMINATED or (self._was_stopped and (code or "error" in status)):
            record["state"] = "unfinished"
        elif code or "error" in status:
            record["error"] = Secrets().hidden_in(status.get("error") or self._last_words(code))
        elif "models" not in status:
            record["error"] = "The program ended without calling learn() on a model of SB3 in its first process."
        else:
            record |= {"state": "finished", "score": status["models"][-1].get("score"), "models": status["models"]}
        keep_what_was_written(self.folder)
        records.write(self.folder / records.RUN, record)
        (self.folder / records.STATUS).unlink(missing_ok=True)
        self.claim.release()
        return record

    def _last_words(self, code: int) -> str:
        with (self.folder / records.OUTPUT).open("rb") as output:
            output.seek(max(output.seek(0, os.SEEK_END) - 4000, 0))
            lines = output.read().decode(errors="replace").splitlines()
        said = [line for line in lines if line.strip() and not line.startswith("vecenv: ")]
        ending = f"It was killed by signal {-code}." if code < 0 else f"It exited with status {code}."
        return f"{ending} Its last line was: {said[-1]}" if said else ending
