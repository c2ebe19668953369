"""Reads this package's records back from event files, without a back end."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tensorboard.compat.proto import event_pb2
from tensorboard.compat.tensorflow_stub import errors
from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import PyRecordReader_New

from keras_adamtype.records.events import FILE_SUFFIX, RECORD_FORMAT

Records = dict[int, dict[str, Any]]


class LogError(Exception):
    """The logs cannot be used. The message says why."""


def read_records(folder: Path, tag: str) -> Records:
    """Return a folder's records by step, less those that a resumed run replaced."""
    records: Records = {}
    for path in sorted(folder.glob(f"*tfevents*{FILE_SUFFIX}")):
        for event in _events(path):
            if event.session_log.status == event_pb2.SessionLog.START:
                records = {s: r for s, r in records.items() if s < event.step}
            for value in event.summary.value:
                if value.tag == tag:
                    records[event.step] = _parse(value.tensor.string_val[0], path)
    return records


def _events(path: Path) -> Iterator[Any]:
    reader = PyRecordReader_New(str(path))
    # A file that is being written, or was cut short, ends in part of a record.
    with contextlib.suppress(errors.OutOfRangeError, errors.DataLossError):
        while True:
            reader.GetNext()
            yield event_pb2.Event.FromString(reader.record())


def _parse(content: bytes, path: Path) -> dict[str, Any]:
    record: dict[str, Any] = json.loads(content)
    if record["format"] > RECORD_FORMAT:
        raise LogError(f"{path} was written by a newer keras-adamtype. Upgrade it.")
    return record
