"""TFRecord framing. TensorBoard's own computes its checksums in Python, 100× slower."""

import struct
from collections.abc import Iterator
from typing import BinaryIO

import google_crc32c


def framed(content: bytes) -> bytes:
    length = struct.pack("<Q", len(content))
    return length + _checksum(length) + content + _checksum(content)


def unframed(file: BinaryIO) -> Iterator[bytes]:
    """Yield the records up to any that is torn, as in a file still being written."""
    while (header := file.read(12))[8:] == _checksum(header[:8]):
        content = file.read(struct.unpack("<Q", header[:8])[0])
        if file.read(4) != _checksum(content):
            return
        yield content


def _checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF)
