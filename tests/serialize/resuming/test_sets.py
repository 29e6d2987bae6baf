"""A saved set goes on in the order of the one that was never saved."""

import gc
import weakref

import pytest
from hypothesis import given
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
