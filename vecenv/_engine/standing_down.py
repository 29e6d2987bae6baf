"""What "auto" does once its workers cost more than they save."""

import logging
import pickle

from vecenv._engine.moving import packed
from vecenv._engine.process.governor import Governor
from vecenv._engine.process.worker import ProcessWorker
from vecenv._engine.protocol import Call
from vecenv._engine.scheduler import Scheduler
from vecenv._engine.worker import InlineWorker
from vecenv._errors import warn

_LOSING = "The workers have cost more time than they saved for a while, as they do on a busy machine."


def watch_workers(scheduler: Scheduler) -> None:
    """The first shard must be the caller's."""
    governor = Governor()

    def after_step(took: float, would_take: float) -> None:
        if governor.is_losing(took, would_take):
            scheduler.after_step = None
            _stand_down(scheduler)

    scheduler.after_step = after_step


def _stand_down(scheduler: Scheduler) -> None:
    own, *others = scheduler.workers
    assert isinstance(own, InlineWorker)
    pickles = scheduler.call(scheduler.everyone[own.indices.stop :], Call("its move", packed))
    try:
        own.shard.envs += [pickle.loads(each) for each in pickles]
    except (TypeError, OSError):  # one could not be packed, or its log is gone
        warn(f"{_LOSING} These environments cannot be moved out of them. If the machine stays busy, use DummyVecEnv.")
        return
    own.indices, scheduler.workers, scheduler.owners = scheduler.everyone, [own], [own] * len(scheduler.everyone)
    for worker in others:
        assert isinstance(worker, ProcessWorker)
        worker.channel.close()
    logging.getLogger("vecenv").info("auto: %s All environments are in the caller from now on.", _LOSING)
