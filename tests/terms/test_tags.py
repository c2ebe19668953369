"""Each variable is charted under a tag of its own, which matches between runs."""

import hypothesis
import keras
import pytest
from hypothesis import strategies

from keras_adamtype import Adam, ConvergenceMonitor
from keras_adamtype.diagnosis import charts
from keras_adamtype.records.events import EventWriter
from keras_adamtype.records.point import Point, Recovery
from keras_adamtype.terms.tags import tag_names
from tests import helpers as h
from tests.logs import Logs

pytestmark = h.once


def test_tags_count_the_suffixes_of_wrapped_and_nested_layers_afresh():
    paths = [
        "bidirectional_4/forward_lstm_9/lstm_cell/kernel",
        "lstm_10/lstm_cell/bias",
        "conv2d_12/bias",
    ]
    assert [*tag_names(paths, ["conv2d_9"]).values()] == [
        "bidirectional/forward_lstm/lstm_cell/kernel",
        "lstm_1/lstm_cell/bias",
        "conv2d_1/bias",
    ]


@pytest.mark.parametrize(
    "names",
    [["dense_0", "dense_1", "dense"], ["dense_0", "dense_7"], ["dense_1", "dense_2"]],
)
def test_layers_that_a_user_numbered_keep_their_names(names):
    paths = [f"{name}/kernel" for name in names]
    assert [*tag_names(paths, names).values()] == paths


layer_names = strategies.builds(
    "{}{}{}".format,
    strategies.sampled_from(["", "", "forward_", "backward_"]),
    strategies.sampled_from(["dense", "lstm"]),
    strategies.sampled_from(["", "_0", "_1", "_01", "_2", "_3", "_10", "_1_1"]),
)


@hypothesis.given(strategies.lists(layer_names, unique=True))
def test_no_layer_shares_a_tag_or_takes_the_name_of_another(names):
    tags = tag_names(names, names)
    assert len({*tags.values()}) == len(names)
    assert all(tag == name or tag not in names for name, tag in tags.items())


class TwoBiases(keras.layers.Dense):
    def build(self, input_shape):
        super().build(input_shape)
        self.gate_bias = self.add_weight((self.units,), "zeros", name="gate_bias")

    def call(self, x):
        return super().call(x) + keras.ops.relu(self.gate_bias - 1)


def test_two_biases_of_one_layer_have_separate_charts_of_dead_units(tmp_path):
    model = keras.Sequential([keras.Input((3,)), TwoBiases(2, name="out")], name="net")
    model.compile(Adam(), "mse")
    h.fit(model, ConvergenceMonitor(tmp_path, verbose=False))
    logs, chart = Logs(tmp_path), "4 Share of dead units/net/out"
    assert logs.values(f"{chart}/bias") == [0]
    assert logs.values(f"{chart}/gate_bias") == [1]


def test_the_last_text_lists_more_recoveries_than_tensorboard_keeps_texts(tmp_path):
    writer, recoveries = EventWriter(tmp_path), []
    for step in range(12):
        recoveries.append(Recovery(step, 0, "", "skipped", 1, f"Number {step}.", ""))
        charts.add_recovery(writer, Point(step, "Adam", None, recoveries=recoveries))
        writer.commit(step)
    writer.close()
    assert Logs(tmp_path).last("Recoveries").decode().count("Number") == 12
