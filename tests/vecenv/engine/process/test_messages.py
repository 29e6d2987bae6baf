"""No length of a message, and no interrupt, loses or reorders anything."""

import itertools
import os
import signal
import sys
import threading
import time
from functools import partial

import numpy as np
import pytest

import vecenv
from tests.conftest import on
from tests.envs import Counter
from tests.oracle import assert_same, play
from vecenv._engine.placement import usable_cores
from vecenv._engine.process import transport
from vecenv._engine.process.channel import Channel

ZEROS = np.zeros(2, int)


@pytest.fixture(autouse=True)
def _spinning(monkeypatch):
    """Have workers spin, and so use their mailboxes, however busy the machine is."""
    monkeypatch.setattr(transport, "REVIEW_SECONDS", float("inf"))
    monkeypatch.setattr(transport, "_BRIEF_ABSENCE_SECONDS", float("inf"))


@pytest.mark.skipif(sys.platform != "linux" or usable_cores() < 2, reason="mailboxes need Linux and two cores")
@on("fork", "caller")
@pytest.mark.first_stage(backend=["caller"])
def test_steps_take_the_mailbox_or_the_socket_as_the_other_side_spins_or_sleeps(backend, monkeypatch):
    pauses, sent, send = np.random.default_rng(0).choice([0, 0, 0.0009, 0.001, 0.0015], (2, 600)), [], Channel.send

    def dawdle(env, result):
        time.sleep(pauses[0, env.t - 1])
        return [*result[:4], {"t": env.t}]

    venv = backend([partial(Counter, 1000, dawdle)] * 2)
    venv.reset()
    monkeypatch.setattr(Channel, "send", lambda channel, *message: sent.append(channel) or send(channel, *message))
    for t, pause in enumerate(pauses[1], 1):
        time.sleep(pause)
        assert [info["t"] for info in venv.step(ZEROS)[3]] == [t, t]
    assert len(set(sent)) < len(sent) < 600 * len(set(sent))


@on("fork", "caller")
def test_replies_of_every_length_arrive(backend):
    lengths = [0, 10**6, 5, 10**6, 10**6, *range(3700, 4000, 7), 0]

    def talk(env, result):
        return [*result[:4], {"text": "x" * lengths[env.t - 1]}]

    env_fns = [partial(Counter, len(lengths), talk)] * 2
    assert_same(play(backend(env_fns), len(lengths)), play(vecenv.DummyVecEnv(env_fns), len(lengths)))


@on("fork")
@pytest.mark.parametrize("actions", [[0, 0], ZEROS], ids=["pickled", "shared"])
def test_reset_recovers_from_an_interrupt(backend, actions):
    def interrupt(*_):
        raise KeyboardInterrupt

    venv = backend([partial(Counter, delay=0.4), Counter])
    play(venv, 1)
    previous = signal.signal(signal.SIGUSR2, interrupt)
    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGUSR2)).start()
    with pytest.raises(KeyboardInterrupt):
        venv.step(actions)
    signal.signal(signal.SIGUSR2, previous)
    assert venv.get_attr("t") == [2, 2]
    assert not venv.reset().any()
    assert venv.step(actions)[1].tolist() == [1, 1]


@on("fork", "caller")
@pytest.mark.parametrize(
    "call", [lambda venv: venv.step(ZEROS), lambda venv: venv.get_attr("t")], ids=["step", "get_attr"]
)
@pytest.mark.extended
def test_an_interrupt_at_any_line_leaves_it_usable(backend, call):
    venv = backend([partial(Counter, 9, lambda env, result: [*result[:4], {"t": env.t}])] * 2)
    expected = play(venv, 3)

    def interrupt_after(lines):
        def trace(frame, event, _):
            # The channel is left out: a message that is torn there is reported as a lost worker.
            if "vecenv" not in frame.f_globals["__name__"].split(".")[0] or "channel" in frame.f_code.co_filename:
                return None
            if event == "line" and next(lines, None) is None:
                raise KeyboardInterrupt
            return trace

        return trace

    finished = 0
    for count in itertools.count():
        sys.settrace(interrupt_after(iter(range(count))))
        try:
            call(venv)
            finished += 1
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(None)
        assert_same(play(venv, 3), expected)
        if finished == 5:  # spinning makes the number of lines vary
            break
    assert count > 50
