"""What the experiment scripts share: where a figure goes."""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt


def parser(description: str) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description)
    result.add_argument("--out", type=Path, default=Path("figures"), metavar="FOLDER")
    return result


def grid(rows: int, columns: int, scale: float = 1):
    size = 3.4 * scale * columns, 2.8 * scale * rows
    return plt.subplots(rows, columns, figsize=size, layout="constrained")


def save(figure, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=80)
    plt.close(figure)
    print(f"Wrote {path}")
