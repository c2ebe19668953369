"""Train Chen et al.'s MNIST network and log its convergence terms to TensorBoard."""

import argparse
import shlex
import sys
import time
from pathlib import Path

import keras
import mnist_data

import keras_adamtype

BATCH_SIZE = 50
OPTIMIZERS = {
    name.lower(): cls
    for name in keras_adamtype.__all__
    if isinstance(cls := getattr(keras_adamtype, name), type)
    and issubclass(cls, keras_adamtype.GeneralizedAdam)
    # In lower case, `RMSprop` would hide the paper's `RMSProp`.
    and name not in ("GeneralizedAdam", "RMSprop")
}


def build_model(optimizer: keras.Optimizer) -> keras.Model:
    """Return the compiled CNN. `docs/papers.md` says which sizes are ours."""
    options = {"padding": "same", "activation": "relu"}
    convolutions = [
        keras.layers.Conv2D(6, 6, strides=1, name="conv1", **options),
        keras.layers.Conv2D(12, 5, strides=2, name="conv2", **options),
        keras.layers.Conv2D(24, 6, strides=2, name="conv3", **options),
    ]
    return _classifier("cnn", convolutions, 200, optimizer)


def build_mlp(optimizer: keras.Optimizer) -> keras.Model:
    """Return the network of the TF1 code, for which its rate of 0.01 was chosen."""
    return _classifier("mlp", [], 100, optimizer)


def _classifier(name: str, first: list, units: int, optimizer) -> keras.Model:
    last = [
        keras.layers.Flatten(),
        keras.layers.Dense(units, activation="relu", name="hidden"),
        keras.layers.Dense(10, name="logits"),
    ]
    model = keras.Sequential([keras.Input((28, 28, 1)), *first, *last], name=name)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer=optimizer, loss=loss, metrics=["accuracy"])
    return model


def batches(train: mnist_data.Split, order: str, seed: int) -> keras.utils.PyDataset:
    if order == "cyclic":
        return keras_adamtype.cyclic_batches(*train, BATCH_SIZE)
    return keras_adamtype.iid_batches(*train, BATCH_SIZE, seed)


def add_data_options(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--full", action="store_true", help="download all of MNIST")
    source.add_argument(
        "--data", type=Path, metavar="PATH", help="MNIST as an .npz file"
    )


def load(args: argparse.Namespace) -> tuple[mnist_data.Split, mnist_data.Split]:
    try:
        if args.full:
            return mnist_data.download()
        train, test = mnist_data.read(args.data or mnist_data.SAMPLE)
    except mnist_data.DataError as error:
        sys.exit(f"error: {error}")
    if not args.data:
        print(
            f"Using a sample of MNIST: {len(train[0]):,} training and {len(test[0]):,} "
            "test images. Pass --full or --data for all of it."
        )
    return train, test


def print_tensorboard_command(log_dir: Path) -> None:
    tensorboard = Path(sys.executable).with_name("tensorboard")
    every_text = "--samples_per_plugin=text=0"
    command = shlex.join([str(tensorboard), every_text, "--logdir", str(log_dir)])
    print(f"\nTo see the charts, run:\n  {command}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--optimizer", type=str.lower, choices=OPTIMIZERS, default="amsgrad"
    )
    parser.add_argument("--order", choices=["iid", "cyclic"], default="iid")
    parser.add_argument("--learning-rate", type=float, help="default: the optimizer's")
    parser.add_argument("--epochs", type=int, help="default: about 2,400 updates")
    parser.add_argument("--probe", action="store_true", help="add an AssumptionProbe")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--log-dir", type=Path, default=Path("tb_logs"))
    add_data_options(parser)
    args = parser.parse_args()
    if args.epochs is not None and args.epochs < 1:
        parser.error(f"--epochs must be at least 1, not {args.epochs}")

    train, test = load(args)
    try:
        rate = (
            {} if args.learning_rate is None else {"learning_rate": args.learning_rate}
        )
        optimizer = OPTIMIZERS[args.optimizer](**rate)
        data = batches(train, args.order, args.seed)
    except ValueError as error:
        parser.error(str(error))
    keras.utils.set_random_seed(args.seed)
    run = (
        args.log_dir / f"{args.optimizer}-{args.order}-{time.strftime('%Y%m%d-%H%M%S')}"
    )
    callbacks = [keras_adamtype.ConvergenceMonitor(run, update_freq=50)]
    if args.probe:
        callbacks.append(keras_adamtype.AssumptionProbe(*train, BATCH_SIZE, run))
    build_model(optimizer).fit(
        data,
        epochs=args.epochs or max(1, 2400 // len(data)),
        validation_data=test,
        callbacks=callbacks,
    )
    if args.probe:
        print(f"AssumptionProbe: {callbacks[-1].estimate}")
    print_tensorboard_command(args.log_dir)


if __name__ == "__main__":
    main()
