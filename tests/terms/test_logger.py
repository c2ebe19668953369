"""`TermsLogger` logs what the monitor does, less the findings, and no more."""

import keras
import numpy as np
import pytest

from keras_adamtype import AMSGrad, ConvergenceMonitor, TermsLogger
from keras_adamtype.report.runs import find_runs
from tests import helpers as h

X, Y = h.regression_data(256)


def logged_run(kind, folder, make=AMSGrad):
    callback = kind(folder, 20, verbose=False)
    model = h.small_model(make(0.01))
    options = {"validation_split": 0.25, "shuffle": False, "verbose": 0}
    model.fit(X, Y, 4, epochs=3, callbacks=[callback], **options)
    (run,) = find_runs(folder, pytest.fail)
    return callback, run


@pytest.mark.each_backend
@pytest.mark.parametrize("make", [AMSGrad, keras.optimizers.Adam])
def test_the_logger_charts_the_same_numbers_as_the_monitor(make, tmp_path):
    logger, plain = logged_run(TermsLogger, tmp_path / "logger", make)
    monitor, full = logged_run(ConvergenceMonitor, tmp_path / "monitor", make)
    assert len(plain.scalars()) > 400
    assert plain.scalars() == pytest.approx(full.scalars(), rel=1e-5, nan_ok=True)
    assert logger.history == monitor.history == plain.history
    assert plain.diagnosis.status == full.diagnosis.status
    assert (plain.epochs, plain.figures.keys()) == (full.epochs, full.figures.keys())
    assert logger.run_dir == plain.folder


@pytest.mark.each_backend
def test_a_logged_fit_loads_no_diagnosis_and_makes_no_call_of_its_own(tmp_path):
    code = f"""
import sys, keras, numpy as np
from keras_adamtype import AMSGrad, TermsLogger

class Counted(keras.layers.Dense):
    calls = 0
    def call(self, x):
        Counted.calls += 1
        return super().call(x)

def count_calls(*callbacks):
    model = keras.Sequential([keras.Input((3,)), Counted(1)])
    model.compile(AMSGrad("auto", guard=True), "mse", run_eagerly=True)
    Counted.calls, x = 0, np.ones((8, 3))
    model.fit(x, x[:, 0], 4, validation_split=0.5, verbose=0, callbacks=callbacks)
    return Counted.calls

print(count_calls(TermsLogger({str(tmp_path)!r}, verbose=False)) - count_calls())
print([name for name in sys.modules if name.startswith("keras_adamtype.diagnosis")])
"""
    assert h.run_python("-c", code).splitlines() == ["0", "[]"]
    assert [run.step for run in find_runs(tmp_path, pytest.fail)] == [1]


@pytest.mark.each_backend
def test_the_logger_works_in_a_custom_loop(tmp_path):
    weights, optimizer = h.variables([(2,)]), AMSGrad()
    with TermsLogger(tmp_path, 5, optimizer=optimizer, verbose=False) as logger:
        for gradients in h.gradients(10, [(2,)]):
            h.train(optimizer, weights, [gradients])
            logger.step(loss=1.0)
    assert [terms["steps"] for terms in logger.history] == [5, 10]
    assert logger.history[-1] == optimizer.terms()


@h.once
@pytest.mark.filterwarnings("ignore::keras_adamtype.TrainingWarning")
def test_a_logger_and_a_monitor_can_take_turns_in_one_run(tmp_path):
    model, examined = h.small_model(AMSGrad()), []
    for kind in ConvergenceMonitor, TermsLogger, ConvergenceMonitor:
        callback = kind(tmp_path, verbose=False)
        model.fit(X, np.full_like(Y, 1e6), verbose=0, callbacks=[callback])
        (run,) = find_runs(tmp_path, pytest.fail)
        examined.append(run.diagnosis.examined)
        if kind is TermsLogger:
            assert run.diagnosis.findings == run.diagnosis.hints == []
    assert (run.step, examined) == (24, [8, 0, 8])
