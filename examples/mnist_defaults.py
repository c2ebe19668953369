"""Print each optimizer's test accuracy after one epoch of MNIST, at its defaults."""

import argparse

import keras
import mnist


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    mnist.add_data_options(parser)
    args = parser.parse_args()
    train, test = mnist.load(args)
    for cls in dict.fromkeys(mnist.OPTIMIZERS.values()):
        keras.utils.set_random_seed(args.seed)
        model = mnist.build_model(cls())
        model.fit(*train, batch_size=mnist.BATCH_SIZE, verbose=0)
        _, accuracy = model.evaluate(*test, batch_size=500, verbose=0)
        print(f"{cls.__name__:16} {accuracy:.2%}", flush=True)


if __name__ == "__main__":
    main()
