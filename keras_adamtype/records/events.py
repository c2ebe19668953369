"""Writes and reads TensorBoard event files, without TensorFlow."""

import json
import struct
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO

import google_crc32c
import numpy as np
from google.protobuf.message import DecodeError
from tensorboard.compat.proto import event_pb2, summary_pb2, tensor_pb2, types_pb2

from keras_adamtype.records.folders import FILE_SUFFIX, Folder

# Records of this plugin hold JSON with float64 figures. TensorBoard skips them.
PLUGIN = "keras_adamtype"
RECORD_FORMAT = 1
TERMS_RECORD = "record/terms"
PROBE_RECORD = "record/probe"
VARIABLES_RECORD = "record/variables"
MARK_RECORD = "record/mark"
# TensorBoard follows only one growing file in a folder, so the probe has its own.
PROBE_FOLDER = "probe"
# Of the tags under which Keras' own logs are charted.
EPOCH_PREFIX = "epoch/"
_DATA_CLASSES = {
    "scalars": summary_pb2.DATA_CLASS_SCALAR,
    "images": summary_pb2.DATA_CLASS_BLOB_SEQUENCE,
    PLUGIN: summary_pb2.DATA_CLASS_UNKNOWN,
}
_LONGEST_START = 64  # bytes
Records = list[tuple[int, dict[str, Any]]]


class EventWriter:
    """Collects the values of one step, and writes them as one event.

    Nothing is buffered between events, so a killed run leaves all that it logged.
    """

    def __init__(self, folder: Folder) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        # TensorBoard reads a folder's files in the order of their names.
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        name = f"events.out.tfevents.{seconds}.{nanoseconds:09}.{uuid.uuid4().hex[:8]}"
        self._name = name + FILE_SUFFIX
        self._file = (folder / self._name).open("wb")
        self._described: set[str] = set()
        self._values: list[Any] = []
        self._write(file_version="brain.Event:2")

    def is_in(self, folder: Folder) -> bool:
        """Whether the event file is still in the folder, and not deleted or moved."""
        return (folder / self._name).exists()

    def scalar(self, tag: str, value: float, description: str) -> None:
        self._add(tag, "scalars", description, simple_value=value)

    def histogram(
        self, tag: str, values: np.ndarray, total: int, description: str
    ) -> None:
        """Add a histogram of `total` numbers, of which `values` is a sample."""
        weight = total / values.size
        values = values.round(6)
        # NumPy would spread equal values over a range of 1, which is a decade here.
        bins = 30 if np.ptp(values) else [values[0], values[0]]
        counts, edges = np.histogram(values, bins)
        histogram = summary_pb2.HistogramProto(
            min=edges[0],
            max=edges[-1],
            num=total,
            sum=values.sum() * weight,
            sum_squares=np.square(values).sum() * weight,
            bucket_limit=edges[1:],
            bucket=counts * weight,
        )
        self._add(tag, "histograms", description, histo=histogram)

    def image(self, tag: str, png: bytes, description: str) -> None:
        image = summary_pb2.Summary.Image(encoded_image_string=png)
        self._add(tag, "images", description, image=image)

    def text(self, tag: str, markdown: str, description: str) -> None:
        self.blob(tag, "text", markdown.encode(), description)

    def record(self, tag: str, content: dict[str, Any]) -> None:
        """Add JSON for this package to read back. TensorBoard does not show it."""
        self.blob(
            tag, PLUGIN, json.dumps({"format": RECORD_FORMAT, **content}).encode()
        )

    def blob(
        self, tag: str, plugin: str, content: bytes, description: str = ""
    ) -> None:
        """Add bytes for one of TensorBoard's plugins."""
        tensor = tensor_pb2.TensorProto(dtype=types_pb2.DT_STRING, string_val=[content])
        self._add(tag, plugin, description, tensor=tensor)

    def commit(self, step: int) -> None:
        """Write all values that have been added as one event, at `step`."""
        values, self._values = self._values, []
        self._write(step=step, summary=summary_pb2.Summary(value=values))

    def close(self) -> None:
        self._file.close()

    def _add(self, tag: str, plugin: str, description: str, **content: Any) -> None:
        """Add a value to the next event. A tag's first carries its description."""
        value = summary_pb2.Summary.Value(tag=tag, **content)
        if tag not in self._described:
            self._described.add(tag)
            value.metadata.plugin_data.plugin_name = plugin
            value.metadata.summary_description = description
            value.metadata.data_class = _DATA_CLASSES.get(
                plugin, summary_pb2.DATA_CLASS_TENSOR
            )
        self._values.append(value)

    def _write(self, **fields: Any) -> None:
        event = event_pb2.Event(wall_time=time.time(), **fields)
        self._file.write(framed(event.SerializeToString()))
        self._file.flush()


def read_records(
    files: Iterable[Folder], tag: str, notify: Callable[[str], Any] = lambda _: None
) -> Records:
    """Return the records under `tag`, each with the optimizer's count of updates.

    Records that recovery has undone are left out. `notify` is told of any damage.
    """
    records: Records = []
    for path in files:
        for step, record in _entries(path, tag, notify):
            if record is None:
                # Release 0.1 had a resumed run replace what followed its start.
                records = [each for each in records if each[0] < step]
            elif record["format"] > RECORD_FORMAT:
                notify(f"{path} was written by a newer keras-adamtype. Upgrade it.")
                break
            else:
                step -= record.get("lost", 0) + record.get("stage_start", 0)
                while records and _is_undone(*records[-1], step, record):
                    records.pop()
                records.append((step, record))
    return records


def _is_undone(
    step: int, record: dict[str, Any], later_step: int, later: dict[str, Any]
) -> bool:
    """Whether recovery has gone back past `record`, and so dropped it from the run."""
    is_same_stage = record.get("stage", 0) == later.get("stage", 0)
    return bool(later.get("lost")) and is_same_stage and step > later_step


def read_scalars(
    files: Iterable[Folder], prefixes: tuple[str, ...]
) -> dict[tuple[int, str], float]:
    """Return the charted numbers by step and tag. `read_records` reports any damage."""
    scalars = {}
    for path in files:
        for event in _events(path, prefixes, lambda _: None):
            # Release 0.4 could write two variables under one tag.
            seen: Counter[str] = Counter()
            for each in event.summary.value:
                if each.HasField("simple_value") and each.tag.startswith(prefixes):
                    seen[each.tag] += 1
                    suffix = f" ({seen[each.tag]})" if seen[each.tag] > 1 else ""
                    scalars[event.step, each.tag + suffix] = each.simple_value
    return scalars


def _entries(path: Folder, tag: str, notify: Any) -> Iterator[tuple[int, Any]]:
    """Yield each record under `tag` with its step, or None where a session starts."""
    for event in _events(path, (tag,), notify):
        if event.session_log.status == event_pb2.SessionLog.START:
            yield event.step, None
        for each in (x for x in event.summary.value if x.tag == tag):
            try:
                yield event.step, json.loads(each.tensor.string_val[0])
            except (ValueError, IndexError):
                notify(f"{path} is damaged at step {event.step}. The rest was read.")


def _events(path: Folder, tags: tuple[str, ...], notify: Any) -> Iterator[Any]:
    """Yield the events that may hold one of these tags. Parsing all would be slow."""
    damaged, names = 0, [tag.encode() for tag in tags]
    try:
        with path.open("rb") as file:
            for data in unframed(file):
                damaged += data is None
                try:
                    if data and (
                        len(data) < _LONGEST_START or any(x in data for x in names)
                    ):
                        yield event_pb2.Event.FromString(data)
                except DecodeError:
                    damaged += 1
    except OSError as error:
        notify(f"cannot read {path}: {error.strerror}.")
    if damaged:
        places = f"{damaged} place{'s' * (damaged > 1)}"
        notify(f"{path} is damaged in {places}. The rest of it was read.")


def framed(content: bytes) -> bytes:
    """Return the bytes as a record of an event file: with a length and checksums."""
    length = struct.pack("<Q", len(content))
    return length + _checksum(length) + content + _checksum(content)


def unframed(file: BinaryIO) -> Iterator[bytes | None]:
    """Yield each record, or None for a damaged one. A torn end is a write under way."""
    is_lost = False
    while len(header := file.read(12)) == 12:
        if header[8:] != _checksum(header[:8]):
            yield from () if is_lost else [None]
            is_lost = True
            file.seek(file.tell() - 11)
            continue
        is_lost, content = False, file.read(struct.unpack("<Q", header[:8])[0])
        if len(checksum := file.read(4)) < 4:
            return
        yield content if checksum == _checksum(content) else None


def _checksum(data: bytes) -> bytes:
    """Return the masked CRC-32C that TensorFlow's record files use."""
    crc = google_crc32c.value(data)
    return struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF)
