"""Lets this package's objects take part in the whole of a `model.fit` call.

Keras tells a callback nothing when `fit` raises, a dataset nothing of shuffling or of
a resumed epoch, and an optimizer nothing of the model that has compiled it. So
`Model.fit` is wrapped. A call that involves none of our objects passes straight on.
"""

import contextlib
import contextvars
import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import keras

from keras_adamtype import failsafe
from keras_adamtype.backend.patches import model_cache, patched
from keras_adamtype.backend.protocol import Context

# The copy of a model whose call of Keras' `fit` is to go no further.
_intercepted_model = contextvars.ContextVar[Any]("intercepted_model", default=None)


class FitReached(BaseException):
    """Carries the arguments of Keras' `fit` past any `except Exception` on the way."""


@contextlib.contextmanager
def stopping_at_fit(model: Any) -> Iterator[None]:
    """Have Keras' own `fit` of this model raise `FitReached`, and train nothing."""
    token = _intercepted_model.set(model)
    try:
        yield
    finally:
        _intercepted_model.reset(token)


class FitParticipant:
    """A callback, dataset or optimizer that must know where a `fit` starts and ends."""

    def _around_fit(self, model: Any, arguments: dict[str, Any]) -> Context:
        """Return the context for a call of `fit`, whose `arguments` it may change."""
        raise NotImplementedError


@dataclass
class FitStart:
    """What `fit` has changed by the time that it calls a callback."""

    had_train_function: bool = False


def has_own_step(model: Any) -> bool:
    return type(model).train_step is not keras.Model.train_step


def inner_optimizers(optimizer: Any) -> list[Any]:
    """Return the optimizers that take the steps, inside any of Keras' wrappers."""
    # A user's optimizer may hold anything under these two names.
    inner = getattr(optimizer, "inner_optimizer", None)
    if isinstance(inner, keras.Optimizer):
        return inner_optimizers(inner)
    held: Any = getattr(optimizer, "optimizers", None)
    if isinstance(optimizer, getattr(keras.optimizers, "MultiOptimizer", ())):
        return list(held)  # which may be empty until it is built
    if isinstance(held, list | tuple):
        return [x for x in held if isinstance(x, keras.Optimizer)] or [optimizer]
    return [optimizer]


def optimizers_of(model: Any) -> dict[str, Any]:
    """Return a model's optimizers by attribute: a GAN has several."""
    return {
        name: x for name, x in vars(model).items() if isinstance(x, keras.Optimizer)
    }


def inner_optimizers_of(model: Any) -> list[Any]:
    return [x for each in optimizers_of(model).values() for x in inner_optimizers(each)]


def callbacks_of(arguments: dict[str, Any]) -> list[Any]:
    """Return those among `fit`'s arguments, which may be nested or a `CallbackList`."""
    given = arguments.get("callbacks")
    return list(keras.tree.flatten(getattr(given, "callbacks", given)))


def rate_setters(callbacks: list[Any]) -> list[Any]:
    kinds = keras.callbacks.LearningRateScheduler, keras.callbacks.ReduceLROnPlateau
    return [each for each in callbacks if isinstance(each, kinds)]


@contextlib.contextmanager
def prepend_callback(callback: Any, arguments: dict[str, Any]) -> Iterator[None]:
    """Put a callback first among `fit`'s arguments, whether or not it was there."""
    given: Any = arguments.get("callbacks")
    others = [each for each in callbacks_of(arguments) if each and each is not callback]
    with contextlib.ExitStack() as undo:
        if isinstance(given, keras.callbacks.CallbackList):
            callback.set_model(given.model)
            callback.set_params(getattr(given, "params", None) or {})
            undo.enter_context(patched(given, callbacks=[callback, *others]))
        else:
            arguments["callbacks"] = [callback, *others]
        yield


def _participants(candidates: list[Any]) -> list[FitParticipant]:
    return [each for each in candidates if isinstance(each, FitParticipant)]


_CLASSES_WITH_FIT = [each for each in keras.Model.__mro__ if "fit" in vars(each)]
# From Keras' abstract `fit`: another library's wrapper may show only `*args, **kwargs`.
_, *_FIT_PARAMETERS = inspect.signature(vars(_CLASSES_WITH_FIT[-1])["fit"]).parameters


class _FitCall:
    """The arguments of a call of `fit`, by name, for participants to read and change.

    Each is passed on as it came, by position or by keyword, so the wrapped function
    sees the call that the user wrote, and is the one to refuse a wrong call.
    """

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._args, self._kwargs = args, kwargs
        self._positional = _FIT_PARAMETERS[: len(args)]
        self.arguments = dict(zip(self._positional, args, strict=False)) | kwargs

    def pass_to(self, fit: Callable[..., Any], model: Any) -> Any:
        args = [self.arguments[name] for name in self._positional]
        kwargs = {
            name: value
            for name, value in self.arguments.items()
            if name in self._kwargs or name not in self._positional
        }
        return fit(model, *args, *self._args[len(args) :], **kwargs)


def _wrap(fit: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(fit)
    def fit_with_participants(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = _FitCall(args, kwargs)
        if model is _intercepted_model.get():
            raise FitReached(call.arguments)
        callbacks = callbacks_of(call.arguments)
        known = inner_optimizers_of(model)
        with contextlib.ExitStack() as contexts:
            if present := _participants([call.arguments.get("x"), *known, *callbacks]):
                start = model_cache(model, FitStart)
                start.had_train_function = model.train_function is not None
                if call.arguments.get("verbose", "auto") in ("auto", 1):
                    contexts.enter_context(failsafe.beside_a_progress_bar())
            for each in present:
                contexts.enter_context(each._around_fit(model, call.arguments))
            try:
                return call.pass_to(fit, model)
            finally:
                # A `MultiOptimizer` may find its optimizers only as `fit` builds it.
                for each in _participants(inner_optimizers_of(model)):
                    if each not in known:
                        contexts.enter_context(each._around_fit(model, call.arguments))

    return fit_with_participants


def _install_wrapper() -> None:
    """Replace `fit` in the class that defines it, usually the back end's trainer.

    A new attribute of `keras.Model` would hide the `fit` of a mixin between the two.
    """
    owner: Any = _CLASSES_WITH_FIT[0]
    fit = _wrap(owner.fit)
    # `pickle` looks a function up by these names.
    fit.__module__, fit.__qualname__ = owner.__module__, f"{owner.__qualname__}.fit"
    owner.fit = fit


_install_wrapper()
