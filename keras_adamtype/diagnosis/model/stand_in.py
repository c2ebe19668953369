"""What `preflight`, `investigate` and the finder work on, in place of the model."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from keras_adamtype.backend import keras_private
from keras_adamtype.diagnosis.backend import own_fit
from keras_adamtype.diagnosis.backend.copying import CannotCopy
from keras_adamtype.diagnosis.backend.interrupts import uninterrupted_clean_ups
from keras_adamtype.diagnosis.model import arrays
from keras_adamtype.diagnosis.model.batches import Batches, check_fit_arguments
from keras_adamtype.diagnosis.model.copies import ModelCopy


@dataclass(frozen=True)
class StandIn:
    """A model and its data, as Keras' own `fit` would get them.

    Attributes:
        copy: A copy of the model. It may be built, but not trained.
        data: The batches that it would train on.
        unchecked: What could not be run, for the list of what was not checked.
    """

    copy: ModelCopy
    data: Batches
    unchecked: tuple[str, ...] = ()

    @property
    def model(self) -> Any:
        return self.copy.model


@contextlib.contextmanager
def standing_in(model: Any, arguments: dict[str, Any]) -> Iterator[StandIn]:
    """Yield a stand-in for `model.fit(**arguments)`, and keep the random state."""
    check_fit_arguments(model, arguments)
    keras_private.sync_state(model)
    with uninterrupted_clean_ups():
        stand_in = _stand_in(model, arguments)
        with stand_in.copy.training():
            yield stand_in


def _stand_in(model: Any, arguments: dict[str, Any]) -> StandIn:
    """Copy the model, and let an overridden `fit` prepare the data if it does so."""
    unchecked: tuple[str, ...] = ()
    if own_fit.has_own_fit(model):
        copy = ModelCopy.with_own_variables(model, may_unfreeze=True)
        if prepared := _run_own_fit(copy, arguments):
            return StandIn(copy, Batches.checked(prepared))
        unchecked = (f"`{type(model).__name__}.fit`, which trains by itself",)
    copy = ModelCopy.sharing_variables(model)
    return StandIn(copy, Batches.checked(arguments), unchecked)


def _run_own_fit(copy: ModelCopy, arguments: dict[str, Any]) -> dict[str, Any] | None:
    """Return what the copy's `fit` passes to Keras' own, unless it trains first."""
    own_arguments = {k: x for k, x in arguments.items() if k != "callbacks"}
    for name in own_arguments.keys() & {*arrays.PARTS, "validation_data"}:
        # An overridden `fit` may scale the arrays in place.
        own_arguments[name] = arrays.mapped(arrays.copied_if_numpy, own_arguments[name])
    with contextlib.suppress(CannotCopy), copy.training():
        if passed := own_fit.arguments_passed_on(copy.model, own_arguments):
            return passed | {"callbacks": arguments.get("callbacks")}
    return None
