"""Paths on any file system that TensorFlow knows, such as `gs://`.

`etils.epath` would not do: it takes schemes that it does not know, such as `hdfs://`,
for local paths.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tensorflow.io import gfile


@dataclass(frozen=True, order=True)
class RemotePath:
    """The part of `pathlib.Path` that logs need."""

    address: str

    def __str__(self) -> str:
        return self.address

    def __truediv__(self, name: str) -> "RemotePath":
        return RemotePath(f"{self.address.removesuffix('/')}/{name}")

    @property
    def name(self) -> str:
        return self.address.rstrip("/").rpartition("/")[2]

    def exists(self) -> bool:
        return bool(gfile.exists(self.address))

    def is_dir(self) -> bool:
        return bool(gfile.isdir(self.address))

    def iterdir(self) -> Iterator["RemotePath"]:
        return (self / name.strip("/") for name in gfile.listdir(self.address))

    def mkdir(self, parents: bool = True, exist_ok: bool = True) -> None:
        gfile.makedirs(self.address)

    def open(self, mode: str) -> Any:
        return gfile.GFile(self.address, mode)
