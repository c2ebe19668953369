"""Reads this package's records back from event files, without a back end."""

import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from google.protobuf.message import DecodeError
from tensorboard.compat.proto import event_pb2

from keras_adamtype.records.events import RECORD_FORMAT
from keras_adamtype.records.folders import Folder
from keras_adamtype.records.framing import unframed

_LONGEST_START = 64  # bytes
Records = list[tuple[int, dict[str, Any]]]


def read_records(
    files: Iterable[Folder], tag: str, notify: Callable[[str], Any] = lambda _: None
) -> Records:
    """Return the counts and records that can be read, and `notify` of the rest."""
    records: Records = []
    for path in files:
        try:
            for step, record in _entries(path, tag, notify):
                if record is None:
                    # Release 0.1 had a resumed run replace what followed its start.
                    records = [each for each in records if each[0] < step]
                elif record["format"] > RECORD_FORMAT:
                    notify(f"{path} was written by a newer keras-adamtype. Upgrade it.")
                    break
                else:
                    step -= record.get("lost", 0)
                    # What recovery has undone is no part of the run.
                    while records and record.get("lost") and records[-1][0] > step:
                        records.pop()
                    records.append((step, record))
        except OSError as error:
            notify(f"cannot read {path}: {error.strerror}.")
    return records


def _entries(path: Folder, tag: str, notify: Any) -> Iterator[tuple[int, Any]]:
    damaged, name = 0, tag.encode()
    with path.open("rb") as file:
        for data in unframed(file):
            damaged += data is None
            # Most events are only charts.
            if data is None or (len(data) >= _LONGEST_START and name not in data):
                continue
            try:
                event = event_pb2.Event.FromString(data)
                values = [each for each in event.summary.value if each.tag == tag]
                found = [json.loads(each.tensor.string_val[0]) for each in values]
            except (DecodeError, ValueError, IndexError):
                damaged += 1
                continue
            if event.session_log.status == event_pb2.SessionLog.START:
                yield event.step, None
            yield from ((event.step, record) for record in found)
    if damaged:
        places = f"{damaged} place{'s' * (damaged > 1)}"
        notify(f"{path} is damaged in {places}. The rest of it was read.")
