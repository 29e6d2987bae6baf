import logging
import warnings

import pytest

from vecenv._algorithms.lean.gate import report


@pytest.fixture(autouse=True)
def slow_paths(caplog):
    """Returns the reasons given so far for using SB3's code."""
    report.cache_clear()
    caplog.set_level(logging.INFO, "vecenv")
    warnings.filterwarnings("ignore", "You have specified a mini-batch size")
    return lambda: [record.message for record in caplog.records if record.message.startswith("SB3's own code")]
