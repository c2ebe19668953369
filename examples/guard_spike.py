"""Adam memorizes 256 images until its loss explodes. With the guard it does not."""

import figures
import keras
import mnist_data
import numpy as np

from keras_adamtype import Adam, AMSGrad

EPOCHS, UPDATES_PER_EPOCH, BATCH_SIZE = 160, 40, 32
OPTIMIZERS = {
    "Adam": lambda: Adam(3e-3),
    "Adam(guard=True)": lambda: Adam(3e-3, guard=True),
    "AMSGrad": lambda: AMSGrad(3e-3),
}


def losses(optimizer: keras.Optimizer) -> np.ndarray:
    (x, y), _ = mnist_data.read(mnist_data.SAMPLE)
    rows = np.arange(UPDATES_PER_EPOCH * BATCH_SIZE) % 256
    x = x[rows].reshape(-1, 14, 2, 14, 2).mean((2, 4)).reshape(-1, 196)
    keras.utils.set_random_seed(0)
    dense = keras.layers.Dense
    model = keras.Sequential([dense(32, "relu"), dense(32, "relu"), dense(10)])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer, loss, steps_per_execution=UPDATES_PER_EPOCH)
    history = model.fit(x, y[rows], BATCH_SIZE, EPOCHS, verbose=0)
    return np.array(history.history["loss"])


def main() -> None:
    args = figures.parser(__doc__).parse_args()
    figure, ax = figures.grid(1, 1, scale=1.6)
    for name, make in OPTIMIZERS.items():
        loss = losses(make())
        late = loss[EPOCHS // 4 :].max()
        print(f"{name:17} highest late loss {late:.1e}, final loss {loss[-1]:.1e}")
        updates = UPDATES_PER_EPOCH * np.arange(1, EPOCHS + 1)
        ax.semilogy(updates, loss.clip(1e-10), label=name)
    ax.set(title="training loss", xlabel="update")
    ax.legend()
    figures.save(figure, args.out / "guard.png")


if __name__ == "__main__":
    main()
