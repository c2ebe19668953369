"""Small data sets that need no download."""

import ast
import functools
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

ALPHABET = " abcdefghijklmnopqrstuvwxyz.,"
MNIST = Path(__file__).parents[1] / "examples/mnist_sample.npz"
PACKAGES = "asyncio", "email", "tkinter", "logging"


@functools.cache
def digits():
    """Return the MNIST sample at 14×14 with pixels from 0 to 1, and its classes."""
    with np.load(MNIST) as sample:
        x, y = sample["x_train"], sample["y_train"]
    return x.reshape(-1, 14, 2, 14, 2).mean((2, 4)) / 255, y.astype("int32")


def flat_digits():
    x, y = digits()
    return x.reshape(-1, 196), y


def text(length):
    """Return pieces of Python's manual as ids, and each position's next character."""
    manual = " ".join(" ".join(topics.values()).lower().split())
    ids = np.array([ALPHABET.index(c) for c in manual if c in ALPHABET], "int32")
    starts = np.random.default_rng(0).integers(len(ids) - length - 1, size=20_000)
    pieces = ids[starts[:, None] + np.arange(length + 1)]
    return pieces[:, :-1], pieces[:, 1:]


@functools.cache
def sentences():
    """Return lines of the standard library's docstrings, and the package of each."""
    random, found = np.random.default_rng(0), []
    for label, package in enumerate(PACKAGES):
        paths = sorted(Path(sysconfig.get_path("stdlib"), package).rglob("*.py"))
        nodes = (n for path in paths for n in ast.walk(ast.parse(path.read_bytes())))
        texts = (ast.get_docstring(n) for n in nodes if isinstance(n, ast.FunctionDef))
        lines = {x.strip() for text in texts if text for x in text.splitlines()}
        lines = sorted(x for x in lines if len(x.split()) > 5)
        found += [(str(x), label) for x in random.permutation(lines)[:450]]
    texts, labels = zip(
        *(found[i] for i in random.permutation(len(found))), strict=True
    )
    return [*texts], np.array(labels)


def table(columns=8, noise=0.1, seed=0):
    """Return normal columns, and a smooth function of them with noise."""
    random = np.random.default_rng(seed)
    x = random.normal(size=(20_000, columns))
    y = np.tanh(x @ random.normal(size=(columns, 6)) / columns**0.5 * 1.5)
    y = y[:, :3].sum(1) + 2 * y[:, 3] * y[:, 4] + np.abs(y[:, 5])
    return x, ((y - y.mean()) / y.std() + noise * random.normal(size=len(y)))[:, None]


def waves(length=12):
    """Return windows of sums of two sines, and the value that follows each."""
    random = np.random.default_rng(0)
    pace, phase = (
        random.uniform(0.2, 0.9, (2, 20_000, 1)),
        random.uniform(0, 7, (2, 20_000, 1)),
    )
    series = np.sin(pace * np.arange(length + 1) + phase).sum(0)
    return series[:, :-1, None], series[:, -1:]


def ratings(users=3000, items=300):
    """Return ids of users and items, and ratings of rank 3. Most users are rare."""
    random = np.random.default_rng(0)
    user, item = (random.zipf(1.3, 40_000) % n for n in (users, items))
    taste, style = random.normal(size=(users, 3)), random.normal(size=(items, 3))
    score = 3 + 0.6 * np.sum(taste[user] * style[item], 1, keepdims=True)
    return np.stack([user, users + item], 1).astype("int32"), score


def documents(words=20_000, length=12):
    """Return bags of mostly rare words, and a class from their summed weights."""
    random = np.random.default_rng(0)
    bags = (random.zipf(1.4, (20_000, length)) % words).astype("int32")
    score = random.normal(size=words)[bags].sum(1, keepdims=True)
    return bags, (score > np.median(score)) * 1.0


def real_and_noise(real):
    """Return a GAN's data: real samples beside four columns of noise, and zeros."""
    noise = np.random.default_rng(1).normal(size=(len(real), 4))
    return np.hstack([real, noise]), np.zeros((len(real), 1))
