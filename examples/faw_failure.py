"""Faw et al.: an unbiased oracle on which normalized and clipped SGD walk away.

The slides do not give their oracle; this construction is ours. On F = x²/2 it returns
ξ·F′(x), where ξ has mean 1 and variance σ1², but is more often negative than not.
"""

import toy  # isort: skip (it chooses the back end)
import figures
import jax
import jax.numpy as jnp
import numpy as np

from keras_adamtype import AdaGradNorm, ClippedSGD, NormalizedSGD

SIGMA_1, A = 2.0, 0.5


def oracle(x, t, key):
    is_right = jax.random.bernoulli(key, 1 / (1 + SIGMA_1**2 / (1 + A) ** 2))
    return jnp.where(is_right, 1 + SIGMA_1**2 / (1 + A), -A) * x


def compare(updates: int = 10_000, runs: int = 101) -> dict[str, np.ndarray]:
    """Return |x| by [run, update]."""
    optimizers = [AdaGradNorm(0.1, b0=0.1), NormalizedSGD(0.1, 0), ClippedSGD(0.1, 0)]
    return {
        type(o).__name__: np.abs(toy.run(o, oracle, 1, updates, runs, 1).x[..., 0])
        for o in optimizers
    }


def main() -> None:
    args = figures.parser(__doc__).parse_args()
    figure, ax = figures.grid(1, 1, scale=1.7)
    for (name, size), style in zip(compare().items(), ["-", "-", "--"], strict=True):
        low, median, high = np.quantile(size, [0.1, 0.5, 0.9], 0)
        print(f"{name:14} median final |x| = {median[-1]:.3g}")
        updates = np.arange(len(median)) + 1
        ax.loglog(updates, median, style, label=name)
        ax.fill_between(updates, low, high, alpha=0.2)
    ax.set(title="|x|: median, and 10% to 90%", xlabel="update", ylim=(1e-8, 1e3))
    ax.legend()
    figures.save(figure, args.out / "faw-failure.png")


if __name__ == "__main__":
    main()
