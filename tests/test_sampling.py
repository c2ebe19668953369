import keras
import numpy as np
import pytest

from keras_adamtype import SGD, cyclic_batches, iid_batches
from tests import helpers as h


def targets_seen_by_fit(batches, **options):
    """Return the mean target of each batch that `fit` trains on, in order.

    With SGD at a learning rate of 1/2 on (w − y)², each step sets w to that mean.
    """
    layer = keras.layers.Dense(1, use_bias=False)
    model = keras.Sequential([keras.Input((1,)), layer])
    model.compile(SGD(0.5), "mse")
    seen = []

    class Watch(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            seen.append(round(h.flat(self.model.weights)[0], 3))

    model.fit(batches, verbose=0, callbacks=[Watch()], **options)
    return seen


X, Y = np.ones((9, 1), "float32"), np.arange(9.0, dtype="float32")[:, None]


def test_fit_keeps_the_cyclic_order_although_it_shuffles_by_default():
    batches = cyclic_batches(X, Y, 2)
    for _ in range(2):
        assert targets_seen_by_fit(batches, epochs=2) == [0.5, 2.5, 4.5, 6.5, 8] * 2


def test_iid_batches_follow_the_seed_and_differ_by_epoch():
    first, again, other = (
        targets_seen_by_fit(iid_batches(X, Y, 2, seed), epochs=2) for seed in (1, 1, 2)
    )
    assert first == again != other
    assert sorted(first[:5]) != sorted(first[5:])


def test_iid_batches_are_uniform_and_with_replacement():
    ids = np.arange(10_000)
    batches = iid_batches(ids, -ids, 100, seed=0)
    x, y = (
        np.concatenate(part)
        for part in zip(*(batches[i] for i in range(100)), strict=True)
    )
    np.testing.assert_array_equal(x, -y)
    assert len(set(x)) / len(ids) == pytest.approx(1 - 1 / np.e, abs=0.01)
    assert x.mean() == pytest.approx(5000, abs=100)


def test_batches_take_several_inputs_lists_and_no_targets():
    x, y = cyclic_batches({"a": X, "b": Y}, list(range(9)), 4)[-1]
    assert (x["b"].tolist(), y.tolist()) == ([[8.0]], [8])
    assert len(cyclic_batches(X, None, 4)[0]) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((X, Y[:5], 2), r"\[9, 5\]"),
        ((X[:0], Y[:0], 2), "at least one"),
        ((X, Y, 0), "batch_size"),
    ],
)
def test_bad_data_or_batch_size_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        cyclic_batches(*arguments)


class InterruptThirdEpoch(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        if epoch == 2:
            raise KeyboardInterrupt


@pytest.mark.parametrize("steps_per_epoch", [None, 3])
@pytest.mark.parametrize("same_dataset", [False, True])
@pytest.mark.matrix
def test_iid_batches_resume_with_a_backup(same_dataset, steps_per_epoch, tmp_path):
    def train(batches, *callbacks):
        model = h.small_model(SGD(0.1))
        model.fit(
            batches,
            epochs=4,
            verbose=0,
            callbacks=list(callbacks),
            steps_per_epoch=steps_per_epoch,
        )
        return h.flat(model.weights)

    def new_batches():
        return iid_batches(*h.regression_data(), 4, seed=0)

    def backup():
        return keras.callbacks.BackupAndRestore(str(tmp_path))

    batches = new_batches()
    with pytest.raises(KeyboardInterrupt):
        train(batches, backup(), InterruptThirdEpoch())
    resumed = train(batches if same_dataset else new_batches(), backup())
    np.testing.assert_array_equal(resumed, train(new_batches()))


def test_a_further_fit_draws_new_iid_batches():
    batches = iid_batches(X, Y, 2, seed=1)
    whole = targets_seen_by_fit(iid_batches(X, Y, 2, seed=1), epochs=2)
    assert targets_seen_by_fit(batches) == whole[:5]
    assert targets_seen_by_fit(batches, initial_epoch=1, epochs=2) == whole[5:]
    assert targets_seen_by_fit(batches) not in (whole[:5], whole[5:])
