"""Train the MNIST CNN with AMSGrad, and test its outlook by decaying the rate.

Then train it with Adam, and at a rate that is far too high, and compare the runs.
"""

import argparse
import time
from pathlib import Path

import keras
import mnist
import mnist_data

from keras_adamtype import Adam, AMSGrad, ConvergenceMonitor, TermsLogger
from keras_adamtype.report.formats import as_table
from keras_adamtype.report.runs import find_runs, in_order

UPDATE_FREQ = 25


class LinearDecay(keras.callbacks.Callback):
    """Lowers the learning rate to zero over one `fit` of so many updates."""

    def __init__(self, updates: int) -> None:
        super().__init__()
        self.remaining = updates

    def on_train_batch_end(self, batch: int, logs: dict | None = None) -> None:
        self.model.optimizer.learning_rate *= 1 - 1 / self.remaining
        self.remaining -= 1


def train(model: keras.Model, data: tuple, callbacks: list, **epochs: int) -> None:
    options = {"batch_size": mnist.BATCH_SIZE, "validation_data": data[1], "verbose": 2}
    model.fit(*data[0], callbacks=callbacks, **options, **epochs)


def new_model(optimizer: keras.Optimizer) -> keras.Model:
    keras.utils.set_random_seed(0)
    return mnist.build_model(optimizer)


def forecast_and_decay(data: tuple, epochs: int, log_dir: Path) -> None:
    """Train at a steady rate, which prints the outlook. Then decay, and compare."""
    model, logger = new_model(AMSGrad()), TermsLogger(log_dir, UPDATE_FREQ)
    train(model, data, [logger], epochs=epochs)
    if not (outlook := logger.outlook):
        print("The run is too short for an outlook.")
        return
    further = max(epochs // 5, 1)
    print(f"\nDecaying the rate to zero, over {further} more epoch(s):")
    decay = LinearDecay(further * len(data[0][0]) // mnist.BATCH_SIZE)
    quiet = TermsLogger(log_dir, UPDATE_FREQ, verbose=False)
    train(model, data, [quiet, decay], initial_epoch=epochs, epochs=epochs + further)
    loss = model.evaluate(*data[0], verbose=0, return_dict=True)["loss"]
    print(
        f"The training loss fell from {outlook.loss:.3g} to {loss:.3g}, by "
        f"{outlook.loss - loss:.2g}. The forecast for the decay alone was "
        f"{outlook.noise:.2g}; the further updates gained something too."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--log-dir", type=Path, default=Path("tb_logs"))
    parser.add_argument("--epochs", type=int, default=8)
    args = parser.parse_args()
    data = mnist_data.read(mnist_data.SAMPLE)
    folder = args.log_dir / f"demo-{time.strftime('%Y%m%d-%H%M%S')}"
    print("\nThe amsgrad run: AMSGrad()")
    forecast_and_decay(data, args.epochs, folder / "amsgrad")
    for name, title, optimizer in [
        ("adam", "Adam()", Adam()),
        ("broken", "Adam(0.2), a rate that is far too high", Adam(0.2)),
    ]:
        print(f"\nThe {name} run: {title}")
        monitor = ConvergenceMonitor(folder / name, UPDATE_FREQ)
        train(new_model(optimizer), data, [monitor], epochs=args.epochs)
    print(f"\n{as_table(in_order(find_runs(folder, print)))}")
    mnist.print_tensorboard_command(folder)


if __name__ == "__main__":
    main()
