"""vecenv 0.3.0 kept no ledger of a program's files, so one is made from its saves."""

from collections.abc import Iterable

from vecenv._state.outputs.ledger import Ledger
from vecenv.serialize._resuming.saved_call import Progress


def fill_ledger(ledger: Ledger, saves: Iterable[Progress | None]) -> None:
    for saved in saves:
        if saved and "shared_logs" in saved.get("outputs", ()):
            for path in saved["outputs"]["written"]:
                ledger.add("wrote", ledger.name_of(path), saved["call"], True)
            for path, size in saved["outputs"]["shared_logs"].items():
                ledger.add("appended", ledger.name_of(path), [size, 0])
            ledger.add("adopted")
