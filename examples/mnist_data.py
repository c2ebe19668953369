"""Loads MNIST: the bundled sample, the full set through Keras, or an .npz file."""

import zipfile
from pathlib import Path

import keras
import numpy as np

SAMPLE = Path(__file__).with_name("mnist_sample.npz")
ARRAYS = ("x_train", "y_train", "x_test", "y_test")

Split = tuple[np.ndarray, np.ndarray]


class DataError(Exception):
    """The data could not be had. The message says why."""


def download() -> tuple[Split, Split]:
    try:
        train, test = keras.datasets.mnist.load_data()
    except Exception as error:  # Keras raises a bare Exception for a failed fetch.
        raise DataError(
            f"could not download MNIST ({error}). "
            "Use --data PATH for a local .npz, or no option for the bundled sample."
        ) from error
    return _prepare("train", *train), _prepare("test", *test)


def read(path: Path = SAMPLE) -> tuple[Split, Split]:
    try:
        with np.lib.npyio.NpzFile(path.expanduser()) as archive:
            if missing := [name for name in ARRAYS if name not in archive]:
                raise DataError(
                    f"{path} lacks {', '.join(missing)}; it holds {', '.join(archive)}."
                )
            x_train, y_train, x_test, y_test = (archive[name] for name in ARRAYS)
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}.") from error
    except (zipfile.BadZipFile, ValueError) as error:
        raise DataError(
            f"{path} is not a whole .npz file of arrays ({error})."
        ) from error
    return _prepare("train", x_train, y_train), _prepare("test", x_test, y_test)


def _prepare(split: str, x: np.ndarray, y: np.ndarray) -> Split:
    """Return images in [0, 1] of shape (n, 28, 28, 1), and labels of shape (n,)."""
    if x.shape[1:] not in [(28, 28), (28, 28, 1), (1, 28, 28), (784,)] or not len(x):
        raise DataError(f"x_{split} must hold 28×28 images, but has shape {x.shape}.")
    if x.dtype.kind not in "uif" or not 0 <= x.min() <= x.max() <= 255:
        raise DataError(f"x_{split} must hold pixels from 0 to 255, or from 0 to 1.")
    if y.shape == (len(x), 10):
        y = y.argmax(1)
    if y.size != len(x) or not np.isin(y, range(10)).all():
        raise DataError(
            f"y_{split} must hold one digit for each of the {len(x)} images, "
            f"but has shape {y.shape} and starts with {y.ravel()[:3]}."
        )
    scale = 255 if x.max() > 1 else 1
    return x.reshape(-1, 28, 28, 1).astype("float32") / scale, y.ravel().astype("int32")
