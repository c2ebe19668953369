"""Lets this package's objects take part in the whole of a `model.fit` call.

Keras does not tell a callback when `fit` raises, a dataset whether it is shuffled or
resumed, or an optimizer which model has compiled it. So importing this module wraps
`Model.fit`. The wrapper looks for `FitParticipant`s among the data, optimizers and
callbacks, and runs Keras' `fit` inside their contexts. A call that has none passes
straight on.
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

# The model, always one of our copies, that is inside `stopping_at_fit`.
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
    """The state of a model before `fit`, which has changed it when callbacks begin."""

    had_train_function: bool = False


def has_own_step(model: Any) -> bool:
    """Whether the model's class overrides `train_step`."""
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
    """Return all of a model's optimizers that take steps, without Keras' wrappers."""
    outer = optimizers_of(model).values()
    return [inner for optimizer in outer for inner in inner_optimizers(optimizer)]


def callbacks_of(arguments: dict[str, Any]) -> list[Any]:
    """Return the callbacks among `fit`'s arguments as a flat list.

    They may have been given nested, or as a `CallbackList`. With none, this is
    `[None]`.
    """
    given = arguments.get("callbacks")
    return list(keras.tree.flatten(getattr(given, "callbacks", given)))


def rate_setters(callbacks: list[Any]) -> list[Any]:
    """Return those of Keras' callbacks that set the learning rate."""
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


_CLASSES_WITH_FIT = [cls for cls in keras.Model.__mro__ if "fit" in vars(cls)]
# The names of `fit`'s parameters after `self`. They come from Keras' abstract `fit`,
# since another library's wrapper may show only `*args, **kwargs`.
_, *_FIT_PARAMETERS = inspect.signature(vars(_CLASSES_WITH_FIT[-1])["fit"]).parameters


class _FitCall:
    """The arguments of a call of `fit`, by name, for participants to read and change.

    Each is passed on as it came, by position or by keyword, so the wrapped function
    sees the call that the user wrote, and is the one to refuse a wrong call.
    """

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._args = args
        self._kwargs = kwargs
        self._positional = _FIT_PARAMETERS[: len(args)]
        self.arguments = dict(zip(self._positional, args, strict=False)) | kwargs

    def pass_to(self, fit: Callable[..., Any], model: Any) -> Any:
        """Call `fit` with the arguments as the participants have left them."""
        args = [self.arguments[name] for name in self._positional]
        kwargs = {
            name: value
            for name, value in self.arguments.items()
            if name in self._kwargs or name not in self._positional
        }
        return fit(model, *args, *self._args[len(args) :], **kwargs)


def _wrap(fit: Callable[..., Any]) -> Callable[..., Any]:
    """Return `fit`, wrapped to run inside the context of each `FitParticipant`."""

    @functools.wraps(fit)
    def fit_with_participants(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = _FitCall(args, kwargs)
        if model is _intercepted_model.get():
            raise FitReached(call.arguments)
        callbacks = callbacks_of(call.arguments)
        optimizers = inner_optimizers_of(model)
        participants = _participants([call.arguments.get("x"), *optimizers, *callbacks])
        with contextlib.ExitStack() as contexts:
            if participants:
                start = model_cache(model, FitStart)
                start.had_train_function = model.train_function is not None
                if call.arguments.get("verbose", "auto") in ("auto", 1):
                    contexts.enter_context(failsafe.beside_a_progress_bar())
            for each in participants:
                contexts.enter_context(each._around_fit(model, call.arguments))
            try:
                return call.pass_to(fit, model)
            finally:
                # A `MultiOptimizer` may find its optimizers only as `fit` builds it.
                for each in _participants(inner_optimizers_of(model)):
                    if each not in optimizers:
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
