"""Reads what SB3's logger and `EvalCallback` write, and a sweep's copy of the former. None runs code from a file."""

import struct
import zipfile
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

import numpy as np

from vecenv._files.reading import check_start, naming
from vecenv._files.rows import read_rows
from vecenv._lazy import require
from vecenv._programs.report.curves import EVALUATION, RETURN, Log
from vecenv._programs.report.sheets import Sheet

_STEPS = "time/total_timesteps", "time/total timesteps", "total_timesteps"
_OF_EVALUATIONS = {"results": EVALUATION, "ep_lengths": "eval/mean_ep_length", "successes": "eval/success_rate"}
# In an event file: the length of a record and a checksum of that, the record, and its checksum of 4 bytes.
_HEADER = struct.Struct("<QI")
# A longer record is an image, a video or a graph.
_MAX_RECORD_BYTES = 2**18
#: For each metric, each step and then its value.
_Pairs = defaultdict[str, array]


def _new_pairs() -> _Pairs:
    return defaultdict(lambda: array("d"))


def _log_of(pairs: _Pairs) -> Log:
    log = Log()
    for name, numbers in pairs.items():
        log.add_values(name, numbers[::2], numbers[1::2])
    return log


def read_progress(paths: Sequence[Path]) -> Log:
    log = Log()
    with naming(paths[0]):
        sheet = Sheet(paths[0], _STEPS)
        columns = sheet.columns([*_STEPS, RETURN, EVALUATION])
        if others := sorted(sheet.names.keys() - columns.keys()):
            log.notes.add(f"these columns hold no numbers: {', '.join(others)}")
        steps = next((columns.pop(name) for name in _STEPS if name in columns), np.empty(0))
        for index in np.flatnonzero(steps % 1 > 0):
            sheet.refuse(int(index), "has no whole number of steps")
    for name, values in columns.items():
        is_given = sheet.has_cells(name) & ~np.isnan(steps)
        log.add_values(name, steps[is_given], values[is_given])
    return log


def read_evaluations(paths: Sequence[Path]) -> Log:
    log = Log()
    with naming(paths[0]), paths[0].open("rb") as file:
        check_start(file.peek(100))
        if not zipfile.is_zipfile(file):
            raise ValueError("it is cut short, or is not a file of NumPy's")
        file.seek(0)
        arrays = np.load(file, allow_pickle=False)
        if not {"timesteps", "results"} <= arrays.keys():
            raise ValueError("it lacks the timesteps and the results that EvalCallback writes")
        steps = arrays["timesteps"]
        for name in _OF_EVALUATIONS.keys() & arrays.keys():
            if len(values := arrays[name]) == len(steps) > 0:
                log.add_values(_OF_EVALUATIONS[name], steps, values.reshape(len(steps), -1).mean(1))
    return log


def read_metrics(path: Path) -> Log:
    pairs = _new_pairs()
    for step, values in read_rows(path):
        for name, value in values.items():
            pairs[name].extend((step, value))
    return _log_of(pairs)


def read_events(paths: Sequence[Path]) -> Log:
    """TensorBoard names each file after the time at which it began."""
    require("tensorboard", "report", "Reading TensorBoard's files")
    pairs, first, last = _new_pairs(), 0.0, 0.0
    ends: dict[str, float] = {}
    for path in sorted(paths):
        with naming(path):
            found, times = _scalars_in(path)
            if found and any(ends.get(name, 0) > times[0] + 1 for name in found):
                raise ValueError(
                    "it was written at the same time as another in its folder, with the same metrics. If each is a "
                    f"run, say so: vecenv report NAME='{path.parent}/*tfevents*'"
                )
        for name, numbers in found.items():
            pairs[name].extend(numbers)
            first, last, ends[name] = first or times[0], times[1], times[1]
    log = _log_of(pairs)
    log.span, log.folder = (first, last) if first else None, paths[0].parent
    return log


def _scalars_in(path: Path) -> tuple[_Pairs, tuple[float, float]]:
    """With the times of the first and the last event."""
    from google.protobuf.message import DecodeError
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.util.tensor_util import make_ndarray

    pairs, first, event = _new_pairs(), 0.0, Event()
    try:
        for event in map(Event.FromString, _records_in(path)):
            first = first or event.wall_time
            for value in event.summary.value[:]:
                if (number := value.simple_value) or value.HasField("simple_value"):
                    pairs[value.tag].extend((event.step, number))
                elif value.metadata.plugin_data.plugin_name == "scalars" or value.tag in pairs:
                    pairs[value.tag].extend((event.step, float(make_ndarray(value.tensor).item())))
    except DecodeError:
        raise ValueError("one of its records is damaged") from None
    return pairs, (first, event.wall_time)


@cache
def _length_in(header: bytes) -> int | None:
    from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c

    length, checksum = _HEADER.unpack(header)
    return length if masked_crc32c(header[:8]) == checksum else None


def _records_in(path: Path) -> Iterator[bytes]:
    """Less a last one that a kill has cut. TensorBoard's own loop checks each byte in Python, 50 times as slowly."""
    with path.open("rb") as file:
        read = file.read
        while len(header := read(12)) == 12 and any(header):
            if (length := _length_in(header)) is None:
                check_start(header + read(100))
                raise ValueError("it is damaged, or is not an event file")
            if length > _MAX_RECORD_BYTES:
                file.seek(length + 4, 1)
            elif len(record := read(length + 4)) == length + 4:
                yield record[:-4]
