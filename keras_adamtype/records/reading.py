"""Reads this package's records back from event files, without a back end."""

import json
from collections.abc import Iterator
from typing import Any

from tensorboard.compat.proto import event_pb2

from keras_adamtype.records.events import RECORD_FORMAT
from keras_adamtype.records.folders import Folder, event_files
from keras_adamtype.records.framing import unframed

_LONGEST_START = 64  # bytes
Records = dict[int, dict[str, Any]]


class LogError(Exception):
    """The logs cannot be used. The message says why."""


def read_records(folder: Folder, tag: str) -> Records:
    """Return a folder's records by step, less those that a resumed run replaced."""
    records: Records = {}
    for path in event_files(folder):
        for event in _events(path, tag):
            if event.session_log.status == event_pb2.SessionLog.START:
                records = {s: r for s, r in records.items() if s < event.step}
            for value in event.summary.value:
                if value.tag == tag:
                    records[event.step] = _parse(value.tensor.string_val[0], path)
    return records


def _events(path: Folder, tag: str) -> Iterator[Any]:
    """Yield the events that may hold `tag` or start a session: most are only charts."""
    with path.open("rb") as file:
        for data in unframed(file):
            if len(data) < _LONGEST_START or tag.encode() in data:
                yield event_pb2.Event.FromString(data)


def _parse(content: bytes, path: Folder) -> dict[str, Any]:
    record: dict[str, Any] = json.loads(content)
    if record["format"] > RECORD_FORMAT:
        raise LogError(f"{path} was written by a newer keras-adamtype. Upgrade it.")
    return record
