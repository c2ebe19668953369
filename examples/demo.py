"""Train the MNIST CNN with AMSGrad, with Adam, and broken; then compare the runs."""

import argparse
import time
from pathlib import Path

import keras
import mnist
import mnist_data

from keras_adamtype import Adam, AMSGrad, ConvergenceMonitor
from keras_adamtype.report.formats import as_table
from keras_adamtype.report.runs import find_runs, in_order

RUNS = {
    "amsgrad": ("AMSGrad()", AMSGrad),
    "adam": ("Adam()", Adam),
    "broken": ("Adam(0.2), a rate that is far too high", lambda: Adam(0.2)),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--log-dir", type=Path, default=Path("tb_logs"))
    parser.add_argument("--epochs", type=int, default=8)
    args = parser.parse_args()
    train, test = mnist_data.read(mnist_data.SAMPLE)
    folder = args.log_dir / f"demo-{time.strftime('%Y%m%d-%H%M%S')}"
    for name, (title, make) in RUNS.items():
        print(f"\nThe {name} run: {title}")
        keras.utils.set_random_seed(0)
        mnist.build_model(make()).fit(
            *train,
            batch_size=mnist.BATCH_SIZE,
            epochs=args.epochs,
            validation_data=test,
            verbose=2,
            callbacks=[ConvergenceMonitor(folder / name, 25)],
        )
    print(f"\n{as_table(in_order(find_runs(folder, print)))}")
    mnist.print_tensorboard_command(folder)


if __name__ == "__main__":
    main()
