"""An optimizer like the user's, with no state yet and a rate that is a variable."""

from typing import Any

import keras

from keras_adamtype.backend import keras_private
from keras_adamtype.backend.active import ops
from keras_adamtype.backend.fit_hook import inner_optimizers
from keras_adamtype.optimizers.rate_shape import Shape, shape_of
from keras_adamtype.optimizers.traits import is_adaptive


class Scratch:
    """Make it in the scope of the model's strategy."""

    def __init__(self, optimizer: Any, variables: list[Any]) -> None:
        self._copies: dict[Any, Any] = {}
        self.optimizer = self._copy(optimizer, variables)
        self.optimizer.build(variables)
        self._shares = dict.fromkeys(self._copies.values(), 1.0)

    def _copy(self, optimizer: Any, variables: list[Any]) -> Any:
        if hasattr(optimizer, "inner_optimizer"):
            return keras.optimizers.LossScaleOptimizer(
                self._copy(optimizer.inner_optimizer, variables),
                optimizer.initial_scale,
                optimizer.dynamic_growth_steps,
            )
        if inner_optimizers(optimizer) != [optimizer]:
            choose = keras_private.optimizer_chooser(optimizer)
            chosen = {id(v): self._copy(choose(v), variables) for v in variables}
            return type(optimizer)(lambda v: chosen[id(v)], optimizer.loss_scale_factor)
        if optimizer not in self._copies:
            self._copies[optimizer] = keras_private.copy_with_a_fixed_rate(optimizer)
        return self._copies[optimizer]

    @property
    def batches_per_update(self) -> int:
        return max(each.gradient_accumulation_steps or 1 for each in self._copies)

    @property
    def has_stepped(self) -> bool:
        return any(int(ops.to_host(each.iterations)) for each in self._shares)

    @property
    def is_adaptive(self) -> bool:
        return any(map(is_adaptive, self._copies))

    @property
    def decays_by_itself(self) -> bool:
        return all(getattr(each, "sqrt_decay", False) for each in self._copies)

    def follow(self, updates: int) -> Shape:
        """Return the shape of the highest rate. Any others keep their share of it."""
        shapes = {copy: shape_of(own, updates) for own, copy in self._copies.items()}
        top = max(shapes.values(), key=lambda each: each.peak)
        if top.peak:
            self._shares = {copy: each.peak / top.peak for copy, each in shapes.items()}
        return top

    def set_rate(self, rate: float) -> None:
        for copy, share in self._shares.items():
            copy.learning_rate = rate * share
