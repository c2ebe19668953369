"""`TermsLogger`: logs the convergence terms, in `fit` or in a custom loop."""

import contextlib
import numbers
import os
from collections.abc import Iterator
from typing import Any, Self

import keras

from keras_adamtype import ensure
from keras_adamtype.backend.fit_hook import callbacks_of, prepend_callback
from keras_adamtype.backend.loss_observer import loss_name
from keras_adamtype.backend.protocol import Context
from keras_adamtype.records.outlook import Outlook
from keras_adamtype.records.point import Terms
from keras_adamtype.terms.callback import LoggingCallback
from keras_adamtype.terms.forecast import combined
from keras_adamtype.terms.observer import RunObserver
from keras_adamtype.terms.run import Options, Run
from keras_adamtype.terms.session import Session
from keras_adamtype.terms.status import STATUSES


class TermsLogger(LoggingCallback):
    """Charts an optimizer's convergence terms, and says when to decay its rate.

    ```python
    logger = TermsLogger("tb_logs/run")
    model.fit(x, y, callbacks=[logger])
    print(logger.outlook)
    ```

    It works with any Keras optimizer. It never calls the model, reads no data, and
    leaves the training as it would have been. In a custom loop, use it as a context
    manager, and call `step` after each update.

    Args:
        log_dir: A local or remote folder. A run that is resumed from the end of its
            log continues it. Any other goes to the next free subfolder.
        update_freq: The number of updates between points, or `"epoch"`. The last
            update is always logged.
        optimizer: The optimizer to log, if not all that the model has.
        verbose: Whether to print the outlook when training ends. At 2, with the
            convergence status.
        add_to_logs: Whether to add `grad_norm`, `update_to_weight` and
            `effective_stepsize` to each epoch's `logs`, for `History` and trackers.
        loss: Which of a custom `train_step`'s logs is the loss, such as `"g_loss"`.
            By default it is `loss`, or else the first with that word in its name.

    Attributes:
        outlook: How much of the loss a decay of the learning rate would remove, as an
            `Outlook`. It is None for the first few hundred updates, and where the
            stepsize or the loss is unknown.
        history: The `terms()` of the run so far: points 2% apart or more. With several
            optimizers, they are those of the one with the gravest status.
        run_dir: The folder of this run, once it has begun.
    """

    _session: Session | None
    _chooses_the_folder: bool = True
    # Whether to sum the terms. Only `ConvergenceMonitor` can do without them.
    terms: bool = True

    def __init__(
        self,
        log_dir: str | os.PathLike[str] = "tb_logs",
        update_freq: int | str = 100,
        *,
        optimizer: keras.Optimizer | None = None,
        verbose: bool | int = True,
        add_to_logs: bool = False,
        loss: str | None = None,
    ) -> None:
        super().__init__(log_dir, update_freq)
        if not isinstance(loss, str | None):
            raise ValueError(f"`loss` must be a name in the logs. Received: {loss=}")
        if not isinstance(optimizer, keras.Optimizer | None):
            raise ValueError(
                f"`optimizer` must be a Keras optimizer object. Received: {optimizer=}"
            )
        self.verbose, self.loss = verbose, loss
        self.add_to_logs = ensure.flag("add_to_logs", add_to_logs)
        self.history: list[Terms] = []
        self.outlook: Outlook | None = None
        self._optimizer = optimizer
        self._is_new_epoch = False

    # In `fit`

    @contextlib.contextmanager
    def _around_fit(self, model: Any, arguments: dict[str, Any]) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            if self.add_to_logs:
                # Ahead of the callbacks that read the logs.
                undo.enter_context(prepend_callback(self, arguments))
            undo.enter_context(self._joining_fit(model, arguments))
            undo.enter_context(super()._around_fit(model, arguments))
            yield

    def on_train_begin(self, logs: Any = None) -> None:
        super().on_train_begin()
        self._open_session(self.model)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._is_new_epoch = self._has_begun
        if session := self._session:
            params = self.params or {}
            epochs_left = max((params.get("epochs") or 0) - epoch, 0)
            session.epoch = epoch
            session.batches_left = epochs_left * (params.get("steps") or 0)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if (session := self._current_session()) and session.was_read:
            self._publish(session)
        self._is_in_batch = True

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        super().on_epoch_end(epoch)
        if not (session := self._session):
            return
        scalars = {
            name: float(value)
            for name, value in (logs or {}).items()
            if isinstance(value, numbers.Real)
        }
        with self._failsafe("read the loss"):
            scalars |= self._losses_under_the_usual_names(scalars)
        session.advance(self.update_freq == "epoch", {**scalars, "epoch": epoch + 1})
        if self.add_to_logs and logs is not None:
            logs.update(session.epoch_figures())
        self._publish(session)

    def _losses_under_the_usual_names(self, logs: dict[str, float]) -> dict[str, float]:
        """Return a custom step's losses as `loss` and `val_loss`."""
        name = loss_name(self._model, logs, self.loss)
        if self.loss and not name:
            raise ValueError(
                f"`loss` takes any of {', '.join(logs)}. Received: loss={self.loss!r}"
            )
        names = {"loss": name, "val_loss": f"val_{name}"}
        return {usual: logs[own] for usual, own in names.items() if own in logs}

    def on_train_end(self, logs: Any = None) -> None:
        # For later callbacks to read. One of them may still load other weights.
        if session := self._session:
            session.finish()
            self._publish(session, is_last=True)
        super().on_train_end()

    # In a custom loop

    def __enter__(self) -> Self:
        if self._optimizer is None:
            raise ValueError(
                f"In a custom loop, pass `optimizer=` to {type(self).__name__}."
            )
        self._end()
        self._open_session(model=None)
        with self._failsafe("start"):
            self._begin()
        return self

    def step(
        self,
        optimizer_variables: Any = None,
        trainable_variables: Any = None,
        *,
        loss: Any = None,
    ) -> None:
        """Log a point if one is due. Call it after each update of a custom loop.

        Args:
            optimizer_variables: In a loop on `stateless_apply`, what that returned.
            trainable_variables: In such a loop, the weights that it returned.
            loss: The batch's loss, which is not waited for. Without it, all that needs
                a loss is left out.
        """
        if not (session := self._session):
            raise ValueError(
                f"Call `step` inside `with {type(self).__name__}(...) as monitor:`."
            )
        if (optimizer_variables is None) != (trainable_variables is None):
            raise ValueError(
                "Pass both `optimizer_variables` and `trainable_variables`."
            )
        if optimizer_variables is not None:
            session.use_loop_state([*optimizer_variables, *trainable_variables])
        if keras.ops.is_tensor(loss):
            loss = keras.ops.stop_gradient(loss)
        if loss is not None:
            for run in session.runs.values():
                run.pending_losses.append(loss)
        session.after_batch()
        if session.was_read:
            self._publish(session)

    def __exit__(self, *exception: object) -> None:
        self._end()

    # In both

    def _open_session(self, model: Any) -> None:
        self.history, self.outlook = [], None
        with self._failsafe("start"):
            options = Options(
                log_dir=self.log_dir,
                update_freq=self.update_freq,
                updates_per_call=getattr(model, "steps_per_execution", 1),
                sums_terms=self.terms,
                loss_name=self.loss,
                failsafe=self._failsafe,
                callbacks=callbacks_of(self._fit_arguments),
                new_observer=self._new_observer,
            )
            self._session = Session(self._optimizer, model, options)

    def _begin(self) -> None:
        if session := self._session:
            session.begin()
            self.run_dir = session.place.last
            starts = [run.state.point.stage_start for run in session.runs.values()]
            self._stage_start = max(starts, default=0)

    def _current_session(self) -> Session | None:
        """Return the session, once it has counted all batches so far."""
        if self._session and self._is_new_epoch:
            self._is_new_epoch = False
            self._session.check_the_count()
        self._catch_up()
        return self._session

    def _after_batch(self) -> None:
        if self._session:
            self._session.after_batch()

    def _end(self) -> None:
        if not (session := self._session):
            return
        try:
            session.finish()
            self._publish(session, is_last=True)
            if self.verbose and session.is_chief:
                with self._failsafe("print its summary"):
                    if summary := self._summary(session):
                        print(f"{self._printed_name}: {summary}")
        finally:
            self._session = None
            session.close()

    # What `ConvergenceMonitor` extends

    _printed_name: str = "TermsLogger"

    def _new_observer(self, run: Run) -> RunObserver:
        """Return the observer of a run that is beginning."""
        return RunObserver()

    def _joining_fit(self, model: Any, arguments: dict[str, Any]) -> Context:
        """Return a context for the whole `fit`, whose `arguments` it may change."""
        return contextlib.nullcontext()

    def _publish(self, session: Session, is_last: bool = False) -> None:
        """Bring the attributes that users read up to date."""
        session.was_read = False
        if run := self._leading_run(session):
            self.run_dir = session.place.last
            self.history = run.state.history.points if run.state.point.terms else []
            # An optimizer that takes no steps adds no noise.
            stepping = [each for each in session.runs.values() if each.has_news]
            self.outlook = combined([each.state.point.outlook for each in stepping])

    def _leading_run(self, session: Session) -> Run | None:
        """Return the run that the attributes describe: that of the gravest status."""
        runs = [run for run in session.runs.values() if run.has_news]
        return min(
            runs, key=lambda run: STATUSES.index(run.status.status), default=None
        )

    def _summary(self, session: Session) -> str:
        """Return what to print as the session ends."""
        run = self._leading_run(session)
        lines = [str(self.outlook)] if self.outlook else []
        if run and self.verbose == 2:
            lines.append(run.status.note)
        return "\n".join(lines)
