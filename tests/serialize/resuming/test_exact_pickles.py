"""What Python's own pickles forget: the order of a set, and the memory that arrays and tensors share."""

import gc
import weakref
from random import Random

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from vecenv._secrets import Secrets
from vecenv._state import pickles, sets
from vecenv._state.views import Memory

pytestmark = pytest.mark.quick
members = st.integers(-3, 300) | st.tuples(st.integers(-2, 3), st.integers(-2, 3))
histories = st.lists(st.tuples(st.sampled_from(["add", "remove", "pop"]), st.lists(members, max_size=30)), max_size=8)


class Cells(set):
    pass


def live(cells, history):
    seen = []
    for verb, chosen in history:
        for member in chosen:
            if verb == "pop":
                seen.append(cells.pop() if cells else None)
            else:
                (cells.add if verb == "add" else cells.discard)(member)
        seen += [list(cells), list(cells | {1, 9})]
    return seen


def saved(value):
    return pickles.loads(pickles.dumps(value, lambda _: None, Secrets([]), Memory([])), lambda _: None)


@given(st.sampled_from([set, Cells]), histories, histories)
def test_a_saved_set_has_the_same_future(kind, past, future):
    live(cells := kind(), past)
    frozen = frozenset(cells)
    copy, same_copy, frozen_copy = saved([cells, cells, frozen])
    assert copy is same_copy and type(copy) is kind
    assert list(frozen_copy) == list(frozen) and frozen_copy == frozen
    assert live(copy, future) == live(cells, future)


def test_members_with_other_hashes_are_kept_and_released():
    nodes = saved({ValueError(number) for number in range(50)})
    assert sorted(node.args[0] for node in nodes if node in nodes) == list(range(50))

    target = {member := frozenset({1})}
    sets.refill(target, sets.frozen_copy(target))
    alive = weakref.ref(member)
    del member
    assert alive() in target
    target.clear()
    gc.collect()
    assert alive() is None


VIEWS = {
    "row": lambda each: each[-1:],
    "every other": lambda each: each[::2],
    "columns": lambda each: each[..., :2],
    "transposed": lambda each: each.swapaxes(0, -1),
    "other library": lambda each: each.numpy() if isinstance(each, torch.Tensor) else torch.from_numpy(each),
}


@given(st.sampled_from([np.ones, torch.ones]), st.lists(st.sampled_from(list(VIEWS)), max_size=4), st.randoms())
@example(np.ones, ["other library", "every other", "other library", "row"], Random(3))
def test_saved_views_share_their_memory(make, steps, random):
    views = [make((4, 3, 5)) + 0]
    for name in steps:
        views.append(VIEWS[name](random.choice(views)))
    random.shuffle(views)
    copies = saved(views)
    for number, (view, copy) in enumerate(zip(views, copies), 1):
        view += number
        copy += number
    assert [(type(each), each.tolist()) for each in copies] == [(type(each), each.tolist()) for each in views]
