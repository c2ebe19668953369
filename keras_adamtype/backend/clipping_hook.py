"""Shows the gradients that one of Keras' own optimizers is about to clip."""

from collections.abc import Callable
from typing import Any

from keras_adamtype.backend.patches import intercepted
from keras_adamtype.backend.protocol import Context


def before_clipping(optimizer: Any, observe: Callable[[list[Any]], None]) -> Context:
    """Give `observe` each update's gradients, in the order of their variables."""

    def clip(_: Any, method: Any, gradients: list[Any]) -> Any:
        observe(list(gradients))
        return method(gradients)

    return intercepted([optimizer], "_clip_gradients", clip)
