"""Faw et al.: where four methods converge without uniform smoothness."""

import toy  # isort: skip (it chooses the back end)
import figures
import jax.numpy as jnp
import numpy as np

from keras_adamtype import SGD, AdaGradNorm, ClippedSGD, NormalizedSGD

GRADIENTS = {"x⁴": lambda x, *_: 4 * x**3, "cosh x": lambda x, *_: jnp.sinh(x)}
METHODS = {
    "SGD": SGD,
    "ClippedSGD": lambda rate: ClippedSGD(rate, gamma=1),
    "NormalizedSGD": lambda rate: NormalizedSGD(rate, gamma=1),
    "AdaGradNorm": lambda rate: AdaGradNorm(rate, b0=1),
}
RATES = [0.01, 0.03, 0.1, 0.3, 1, 3, 10]
STARTS = [0.5, 1, 2, 4, 8, 16]
OUTCOMES = {"converged": "#2a9d8f", "not yet": "#e9c46a", "blew up": "#9b2226"}


def outcomes(function: str, method: str, rate: float, updates=20_000) -> list[str]:
    """Return the outcome from each of `STARTS`. Converged means |F′| < 0.01."""
    gradient, starts = GRADIENTS[function], np.reshape(STARTS, (-1, 1))
    runs = toy.run(METHODS[method](rate), gradient, starts, updates, len(STARTS), 1)
    return [
        "blew up"
        if not abs(x) < 50
        else "converged"
        if abs(gradient(x)) < 0.01
        else "not yet"
        for x in runs.x[:, -1, 0]
    ]


def main() -> None:
    args = figures.parser(__doc__).parse_args()
    figure, axes = figures.grid(len(GRADIENTS), len(METHODS))
    rates, starts = np.meshgrid(RATES, STARTS, indexing="ij")
    for row, function in zip(axes, GRADIENTS, strict=True):
        for ax, method in zip(row, METHODS, strict=True):
            table = np.array([outcomes(function, method, rate) for rate in RATES])
            print(
                f"{function:7}{method:14}",
                {k: int((table == k).sum()) for k in OUTCOMES},
            )
            for outcome, colour in OUTCOMES.items():
                here = table == outcome
                ax.loglog(
                    rates[here], starts[here], "s", ms=14, c=colour, label=outcome
                )
            ax.set(title=f"{method} on {function}", xlabel="η", ylabel="start")
            ax.margins(0.1)
    handles, labels = axes[0, 0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=3)
    figures.save(figure, args.out / "faw-smoothness.png")


if __name__ == "__main__":
    main()
