"""Finds a model's optimizers, switches their tracking on, and undoes that."""

import contextlib
import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from keras_adamtype.backend import patches
from keras_adamtype.backend.active import ops
from keras_adamtype.backend.fit_hook import inner_optimizers, optimizers_of
from keras_adamtype.backend.listening import LossTap
from keras_adamtype.backend.train_function import Instrument, instrumented, peeking
from keras_adamtype.failsafe import Failsafe
from keras_adamtype.monitor.optimizer_facts import OptimizerFacts
from keras_adamtype.monitor.stock_watch import StockWatch
from keras_adamtype.monitor.watch import Watch
from keras_adamtype.optimizers.base import GeneralizedAdam

_WATCHES: weakref.WeakKeyDictionary[Any, Watch] = weakref.WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class Watched:
    watch: Watch
    facts: OptimizerFacts
    part: str  # the subfolder of its log, if it is one of several
    gets_loss: bool  # not a GAN's own optimizers, unless the loss is named


class Attachment:
    """Watches `optimizer`, or else all of the model's."""

    def __init__(
        self,
        optimizer: Any,
        model: Any,
        failsafe: Failsafe,
        terms: bool,
        loss: str | None,
    ) -> None:
        self._model, self._failsafe, self._terms = model, failsafe, terms
        self._loss = loss
        self.updates_per_call = getattr(model, "steps_per_execution", 1)
        self.watched: list[Watched] = []
        self._hearing: list[Watch] = []
        self.undo = contextlib.ExitStack()
        main = optimizer or getattr(model, "optimizer", None)
        for name, each in {
            "": main,
            **({} if optimizer else optimizers_of(model)),
        }.items():
            if each is not None and (not name or each is not main):
                self._watch_once_known(each, name)
        if model is not None:
            with failsafe("watch the training step"):
                watches = tuple(each.watch for each in self.watched)
                listener = functools.partial(_listen, self._hearing, failsafe)
                buffers = [buffer for watch in watches for buffer in watch.buffers()]
                key = (
                    (loss, *((w, w.sums_terms) for w in watches))
                    if watches
                    else object()
                )
                tap = Instrument(key, LossTap(model, listener, loss), buffers)
                self.undo.enter_context(instrumented(model, tap))

    def peek(self, hear: Callable[[Any], bool]) -> None:
        """Show `hear` each batch, for as long as it returns True."""
        self.undo.enter_context(peeking(self._model, hear))

    def close(self) -> None:
        self.undo.close()

    def _watch_once_known(self, optimizer: Any, name: str) -> None:
        if inner_optimizers(optimizer):
            self._watch(optimizer, name)
            return
        # A `MultiOptimizer` that asks a callable for its optimizers as it is built.
        watch = functools.partial(self._watch, optimizer, name)
        self.undo.enter_context(patches.after_build(optimizer, watch))

    def _watch(self, outer: Any, name: str) -> None:
        inner = inner_optimizers(outer)
        ours = [each for each in inner if isinstance(each, GeneralizedAdam)]
        for position, each in enumerate(ours + [x for x in inner if x not in ours]):
            with self._failsafe(f"watch {type(each).__name__}"):
                if each not in _WATCHES:
                    kind = Watch if each in ours else StockWatch
                    _WATCHES[each] = kind(each, self.updates_per_call)
                watch = _WATCHES[each]
                watch.may_compile = ops.may_compile(self._model)
                self.undo.enter_context(watch.tracking(self._failsafe, self._terms))
                is_alone = position == 0 and len(ours or inner) == 1
                parts = [name, "" if is_alone else f"{position}_{watch.name}"]
                facts = OptimizerFacts(watch, outer, self._model)
                part = "_".join(filter(None, parts))
                gets_loss = not name or self._loss is not None
                self.watched.append(Watched(watch, facts, part, gets_loss))
                self._hearing += [watch] * gets_loss


def _listen(watches: list[Watch], failsafe: Failsafe) -> Callable[[Any], None]:
    calls = {watch: watch.calls for watch in watches}

    def hear(loss: Any) -> None:
        with failsafe("read the loss"):
            for watch in watches:
                watch.trace.add_loss(loss, watch.calls > calls.get(watch, 0))

    return hear
