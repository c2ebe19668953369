"""Faw et al.: AdaGrad-Norm's Õ(1/√T) rate under affine variance, fitted.

F = Σ cosh(x_j) is (1, 1)-smooth. The oracle's variance is σ0² + σ1²‖∇F‖², with σ0 = 1.
"""

import toy  # isort: skip (it chooses the back end)
import figures
import jax
import jax.numpy as jnp
import numpy as np

from keras_adamtype import AdaGradNorm

DIMENSION = 5


def best_gradient(sigma_1: float, updates: int, runs: int = 20) -> np.ndarray:
    """Return min over t ≤ T of the mean over runs of ‖∇F(x_t)‖², for each T."""

    def oracle(x, t, key):
        noise = jax.random.normal(key, (DIMENSION + 1,))
        return jnp.sinh(x) * (1 + sigma_1 * noise[0]) + noise[1:] / np.sqrt(DIMENSION)

    optimizer = AdaGradNorm(1 / (1 + sigma_1**2), b0=1)
    paths = toy.run(optimizer, oracle, np.ones(DIMENSION), updates, runs, 1).x
    return np.minimum.accumulate(np.square(np.sinh(paths)).sum(2).mean(0))


def main() -> None:
    args = figures.parser(__doc__).parse_args()
    figure, ax = figures.grid(1, 1, scale=1.7)
    lengths = np.arange(1, 100_001)
    for sigma_1 in (0, 0.5, 2):
        best = best_gradient(sigma_1, len(lengths))
        label = f"σ1 = {sigma_1}: T^{toy.fitted_power(best, 3000):.2f}"
        print(label)
        ax.loglog(lengths, best, label=label)
    ax.loglog(lengths, lengths**-0.5, "k:", label="1/√T")
    ax.set(title="min over t ≤ T of E‖∇F‖²", xlabel="T")
    ax.legend()
    figures.save(figure, args.out / "faw-rate.png")


if __name__ == "__main__":
    main()
