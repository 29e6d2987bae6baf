"""Which tests wait for the second stage, `pytest -m extended`. The first has five minutes on 2 cores.

A test waits if it carries that marker, or uses the shared Ray. The manual's page on clusters is the first stage's test
of Ray. With the marker `first_stage(name=["PPO"])`, all rows of a test wait but those with such arguments.
"""

import pytest


def mark_second_stage(items):
    has_a_first_row = {}
    for item in items:
        row = item.callspec.params if hasattr(item, "callspec") else {}
        waits = "local_ray" in item.fixturenames or row.get("backend") == "ray"
        if marker := item.get_closest_marker("first_stage"):
            chosen = all(row[name] in values for name, values in marker.kwargs.items())
            has_a_first_row[item.function] = chosen or has_a_first_row.get(item.function, False)
            waits |= not chosen
        if waits:
            item.add_marker(pytest.mark.extended)
    return [function.__name__ for function, has_one in has_a_first_row.items() if not has_one]
