"""The MNIST CNN survives a corrupt batch, and a rate that is far too high."""

import tempfile

import figures
import keras
import mnist
import mnist_data
import numpy as np

from keras_adamtype import ConvergenceMonitor

EPOCHS, BATCHES = 12, 40
# The rate, and the row that holds NaN.
ACCIDENTS = {
    "a corrupt batch in epoch 4": (1e-3, 7000),
    "a rate 300 times too high": (0.3, None),
}


def train(rate: float, bad_row: int | None, recover: bool) -> tuple[list[float], float]:
    """Return each epoch's loss, and the accuracy on the test images."""
    (x, y), test = mnist_data.read(mnist_data.SAMPLE)
    rows = np.random.default_rng(0).integers(
        len(x), size=EPOCHS * BATCHES * mnist.BATCH_SIZE
    )
    x, y = x[rows], y[rows]
    if bad_row:
        x[bad_row] = np.nan
    keras.utils.set_random_seed(0)
    model = mnist.build_model(keras.optimizers.Adam(rate))
    with tempfile.TemporaryDirectory() as folder:
        monitor = ConvergenceMonitor(folder, verbose=False, recover=recover)
        # A stream, so that each epoch has new batches and the bad one comes once.
        starts = range(0, len(x), size := mnist.BATCH_SIZE)
        history = model.fit(
            ((x[i : i + size], y[i : i + size]) for i in starts),
            epochs=EPOCHS,
            steps_per_epoch=BATCHES,
            shuffle=False,
            verbose=0,
            callbacks=[monitor],
        )
    for recovery in monitor.recoveries:
        print(f"  {recovery}")
    return history.history["loss"], model.evaluate(*test, verbose=0)[1]


def main() -> None:
    args = figures.parser(__doc__).parse_args()
    figure, axes = figures.grid(1, 2, scale=1.3)
    for ax, (title, accident) in zip(axes, ACCIDENTS.items(), strict=True):
        print(f"With {title}:")
        for recover, style in {False: "o-", True: ".--"}.items():
            loss, accuracy = train(*accident, recover)
            label = f"recover={recover}: {accuracy:.0%} right"
            print(f"  {label}")
            ax.semilogy(range(1, len(loss) + 1), loss, style, label=label)
        ax.set(title=title, xlabel="epoch", ylabel="training loss")
        ax.legend()
    figures.save(figure, args.out / "recovery.png")


if __name__ == "__main__":
    main()
