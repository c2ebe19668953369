import re
from html import unescape

import keras
import numpy as np
import pytest
from tensorboard.plugin_util import markdown_to_safe_html
from tensorboard.plugins.custom_scalar import layout_pb2

from keras_adamtype import AMSGrad, ConvergenceMonitor, TermsLogger, cyclic_batches
from keras_adamtype.records.events import EventWriter
from keras_adamtype.records.markup import escape
from keras_adamtype.terms import stepsizes
from tests import helpers as h
from tests.logs import Logs

# A fault in monitoring only warns, which must not pass for success.
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@h.every_rule
@pytest.mark.each_backend
def test_tags_match_the_reference(rule, tmp_path):
    weights, optimizer = h.variables(), h.make(rule, track_terms=False)
    reference, points = h.reference_for(rule, weights), []
    with ConvergenceMonitor(tmp_path, 3, optimizer=optimizer) as monitor:
        for step in h.gradients(8):
            before = reference.x
            h.train(optimizer, weights, [step], reference)
            points.append(dict(reference.terms))
            monitor.step()
    logs, terms = Logs(tmp_path), reference.terms
    assert logs.steps() == [3, 6, 8]
    expected = {
        "effective_stepsize/min": reference.e.min(),
        "effective_stepsize/median": np.median(reference.e),
        "effective_stepsize/max": reference.e.max(),
        "effective_stepsize/epsilon_share": 0,
        f"layer_stepsize_median/{weights[1].path}": np.median(reference.e[12:17]),
    }
    for key in terms.keys() - {"steps"}:
        expected[f"sum/{key}"] = terms[key]
        expected[f"per_step/{key}"] = (terms[key] - points[5][key]) / 2
    if "beta_1" in h.RULES[rule]:
        ratio = np.linalg.norm((reference.x - before)[:12]) / np.linalg.norm(
            reference.x[:12]
        )
        expected[f"layer_update_to_weight/{weights[0].path}"] = ratio
    assert {tag: logs.last(tag) for tag in expected} == pytest.approx(
        expected, rel=1e-4
    )
    histogram = logs.values(f"layer_log10_stepsize/{weights[0].path}")[-1]
    assert histogram[:, 2].sum() == 12
    extremes = np.log10([reference.e[:12].min(), reference.e[:12].max()])
    assert [histogram[0, 0], histogram[-1, 1]] == pytest.approx(extremes, abs=1e-4)
    assert all(logs.description(tag) for tag in expected)


def test_large_variable_is_sampled_for_the_median_only(tmp_path):
    gradient = np.random.default_rng(0).uniform(1, 2, 1_200_000).astype("float32")
    gradient[:120_000], gradient[-1] = 0, 100
    shapes = [gradient.shape, (3000,)]
    optimizer = AMSGrad(1.0, beta_2=0, bias_correction=False)
    with ConvergenceMonitor(tmp_path, optimizer=optimizer):
        h.train(optimizer, h.variables(shapes), [[gradient, np.full(3000, 50.0)]])
    last = Logs(tmp_path).last
    assert last("effective_stepsize/min") == pytest.approx(0.01)
    assert last("effective_stepsize/max") == pytest.approx(1e8)
    assert last("effective_stepsize/epsilon_share") == pytest.approx(120 / 1203)
    assert last("effective_stepsize/median") == pytest.approx(
        1 / np.median(gradient), rel=0.02
    )


@pytest.mark.parametrize("rule", ["AMSGrad", "AdaGradNorm"])
@pytest.mark.each_backend
def test_monitoring_leaves_the_weights_alone(rule, tmp_path):
    plain, watched = (h.small_model(h.make(rule, track_terms=False)) for _ in range(2))
    h.fit(plain, epochs=3)
    h.fit(watched, ConvergenceMonitor(tmp_path, 2), epochs=3)
    np.testing.assert_allclose(
        h.flat(watched.weights), h.flat(plain.weights), atol=1e-6
    )


def test_tracks_a_fitted_model_and_only_while_attached(tmp_path):
    model = h.small_model(AMSGrad())
    h.fit(model)
    h.fit(model, ConvergenceMonitor(tmp_path, 5))
    assert model.optimizer.terms()["steps"] == 8
    h.fit(model)
    assert model.optimizer.terms()["steps"] == 8
    h.fit(model, ConvergenceMonitor(tmp_path, 5))
    assert model.optimizer.terms()["steps"] == 16
    assert Logs(tmp_path).steps() == [10, 15, 16, 25, 30, 32]
    assert not model.optimizer.get_config()["track_terms"]


def test_second_fit_continues_steps_and_sums(tmp_path):
    model, monitor = h.small_model(AMSGrad()), ConvergenceMonitor(tmp_path, "epoch")
    h.fit(model, monitor, epochs=2)
    h.fit(model, monitor)
    unbroken = h.small_model(AMSGrad(track_terms=True))
    h.fit(unbroken, epochs=3)
    logs = Logs(tmp_path)
    assert logs.steps() == [8, 16, 24]
    expected = unbroken.optimizer.terms()["oscillation"]
    assert logs.last("sum/oscillation") == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("optimizer_options", "compile_options", "steps"),
    [
        ({}, {"steps_per_execution": 3}, [3, 6, 8]),
        ({"gradient_accumulation_steps": 2}, {}, [2, 4]),
        ({}, {"run_eagerly": True}, [2, 4, 6, 8]),
    ],
)
@pytest.mark.each_backend
def test_points_follow_updates_not_batches(
    optimizer_options, compile_options, steps, tmp_path
):
    is_old_torch = h.IS_OLD_KERAS and h.BACKEND == "torch"
    if is_old_torch and "steps_per_execution" in compile_options:
        pytest.skip("Keras has no steps_per_execution on PyTorch yet")
    model = h.small_model(AMSGrad(**optimizer_options), **compile_options)
    h.fit(model, ConvergenceMonitor(tmp_path, 2))
    assert Logs(tmp_path).steps() == steps


def test_the_overview_comes_first_and_holds_the_terms(tmp_path):
    model, monitor = h.small_model(AMSGrad(0.01)), ConvergenceMonitor(tmp_path, "epoch")
    loss = h.fit(model, monitor, epochs=2).history["loss"][-1]
    logs, (before, now) = Logs(tmp_path), monitor.history
    first = sorted(logs.tags)[:7]
    assert [tag.startswith("0 Overview/") for tag in first] == [True] * 6 + [False]
    added = {key: now[key] - before[key] for key in now}
    expected = [
        loss,
        logs.last("effective_stepsize/median"),
        added["oscillation_weighted"] / 8,
        added["oscillation_weighted"] / added["stepsize_min"],
        added["step_energy"] / added["stepsize_min"],
    ]
    assert [10 ** logs.last(tag) for tag in first[:5]] == pytest.approx(expected, 1e-4)
    assert -3 < logs.last(first[5]) < -1
    assert all(re.search("should|bound", logs.description(tag)) for tag in first[:6])


def test_layout_sets_oscillation_against_stepsize(tmp_path):
    # Long enough for the noise to be charted.
    data = cyclic_batches(*h.regression_data(300), 1)
    h.small_model(AMSGrad()).fit(data, verbose=0, callbacks=[TermsLogger(tmp_path)])
    logs = Logs(tmp_path)
    layout = layout_pb2.Layout.FromString(
        logs.events.Tensors("custom_scalars__config__")[0].tensor_proto.string_val[0]
    )
    charts = [
        {
            tag
            for pattern in chart.multiline.tag
            for tag in logs.tags
            if re.match(pattern, tag)
        }
        for category in layout.category
        for chart in category.chart
    ]
    assert {"sum/oscillation", "sum/stepsize_min"} in charts
    assert all(len(lines) >= 2 for lines in charts)


@h.once
def test_shares_a_folder_with_the_keras_callback(tmp_path):
    callbacks = keras.callbacks.TensorBoard(str(tmp_path)), ConvergenceMonitor(tmp_path)
    h.fit(h.small_model(AMSGrad()), *callbacks)
    assert Logs(tmp_path).steps() == [8]
    assert "epoch_loss" in Logs(tmp_path / "train").tags


@pytest.mark.parametrize(
    "options",
    [
        {"update_freq": 0},
        {"update_freq": "batch"},
        {"log_dir": 3},
        {"stop_on": ["nan"]},
        {"ignore": "nan"},
        {"checks": [print]},
        {"add_to_logs": "yes"},
        {"optimizer": "adam"},
    ],
)
def test_bad_argument(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        ConvergenceMonitor(**options)


@pytest.mark.fault("write its log|NotADirectoryError")
def test_unwritable_folder_warns_and_training_goes_on(tmp_path):
    (tmp_path / "file").touch()
    model = h.small_model(AMSGrad())
    with pytest.warns(RuntimeWarning, match="could not write"):
        h.fit(model, ConvergenceMonitor(tmp_path / "file" / "logs", 2))
    assert model.optimizer.terms()["steps"] == 8


@pytest.mark.fault("write its log")
def test_logging_resumes_after_a_full_disk(tmp_path, monkeypatch):
    commit = EventWriter.commit

    def fail_at_4(writer, step):
        if step == 4:
            raise OSError(28, "No space left on device")
        commit(writer, step)

    monkeypatch.setattr(EventWriter, "commit", fail_at_4)
    with pytest.warns(RuntimeWarning, match="No space left"):
        h.fit(h.small_model(AMSGrad()), ConvergenceMonitor(tmp_path, 2))
    assert Logs(tmp_path).steps() == [2, 6, 8]


@pytest.mark.fault("ZeroDivisionError")
def test_any_fault_warns_once(tmp_path, monkeypatch):
    monkeypatch.setattr(stepsizes.SpreadReader, "read", lambda *_: 1 / 0)
    model = h.small_model(AMSGrad())
    with pytest.warns(RuntimeWarning, match="ZeroDivisionError") as caught:
        h.fit(model, ConvergenceMonitor(tmp_path, 2))
    assert sum(w.category is RuntimeWarning for w in caught) == 1
    assert model.optimizer.terms()["steps"] == 8


@pytest.mark.parametrize("rule", ["AMSGrad", "NormalizedSGD"])
@pytest.mark.parametrize("options", [{}, {"global_clipnorm": 1.0}, {"clipvalue": 1.0}])
def test_nan_gradient_is_reported_with_step_and_layer(rule, options, tmp_path):
    weights, steps, optimizer = h.variables(), h.gradients(7), h.make(rule, **options)
    steps[3][1][2] = steps[5][0][0, 0] = np.nan
    message = f"at step 4, in {weights[1].path}."
    with (
        pytest.warns(RuntimeWarning, match=message),
        ConvergenceMonitor(tmp_path, optimizer=optimizer),
    ):
        h.train(optimizer, weights, steps)
    assert message in Logs(tmp_path).last("non_finite_gradient").decode()


@h.once
def test_names_stay_text_in_markdown():
    name = "<b>*a*</b>_x_[l](u)|`c`&amp;"
    html = markdown_to_safe_html(f"in {escape(name)}")
    assert unescape(html) == f"<p>in {name}</p>"
    assert html.count("<") == 2
