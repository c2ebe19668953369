"""`GeneralizedAdam`: the arguments, the stored state, and the hooks of a rule."""

import inspect
import warnings
from typing import Any

import keras
import numpy as np

from keras_adamtype import checks
from keras_adamtype.backend import keras_private
from keras_adamtype.backend.active import ops
from keras_adamtype.backend.types import Group, Store, Tensor, Variable
from keras_adamtype.optimizers import sums
from keras_adamtype.optimizers.parts import arithmetic_type, divide
from keras_adamtype.optimizers.update import Update
from keras_adamtype.terms import KEYS, Terms

Schedule = keras.optimizers.schedules.LearningRateSchedule

_RESERVED = {
    *("weight", "gradient", "momentum", "average", "accumulator"),
    *("calls", "rate", "log_beta_1_product", "term_sums", "first_fault"),
}


def _checked(name: str, value: Any) -> Any:
    """Return an attribute's value in its plain type, or raise if it is out of range."""
    match name:
        case "beta_1" if callable(value):
            return value
        case "beta_1" | "beta_2":
            return checks.number(name, value, below=1)
        case "epsilon":
            return checks.number(name, value)
        case "ema_momentum":
            return checks.number(name, value, at_most=1)
        case "sqrt_decay" | "bias_correction" | "track_terms":
            return checks.flag(name, value)
        case "jit_compile" if not (value == "auto" or isinstance(value, bool)):
            raise ValueError(
                f'`{name}` must be True, False or "auto". Received: {name}={value!r}'
            )
        case _ if value is None:
            return None
        case "weight_decay" | "clipnorm" | "global_clipnorm" | "clipvalue":
            return checks.number(name, value)
        case "loss_scale_factor":
            return checks.number(name, value, positive=True)
        case "gradient_accumulation_steps":
            return checks.integer(name, value, minimum=2)
    return value


class _Runtime:
    """What is not configuration, kept out of reach of Keras' attribute tracking."""

    def __init__(self) -> None:
        self.store: Store = []
        self.runners: dict[Any, Any] = {}
        self.monitors = 0
        self.pending: list[np.ndarray] = []
        self.learning_rate_at_load: float | None = None


class GeneralizedAdam(keras_private.WholeUpdateOptimizer):
    """Algorithm 1 of Chen et al. (2018). For t = 1, 2, …, from zero state:

        m_t     = β1_t·m_{t-1} + (1 − β1_t)·g_t
        e_t     = α_t·c_t / D_t
        x_{t+1} = x_t − e_t ⊙ m_t

    A subclass names its state in `coordinate_state` and `shared_state`, advances it
    in `update_state` and `update_shared_state`, and gives D_t in `denominator`. It
    stores each argument of its own in an attribute of the same name, which is all
    that saving needs. `docs/custom-rules.md` has an example.

    Args:
        learning_rate: A number, a `LearningRateSchedule`, or a callable without
            arguments.
        sqrt_decay: Whether α_t is `learning_rate`/√t instead of `learning_rate`.
        jit_compile: Whether to compile the update. `"auto"` uses XLA on TensorFlow,
            where it can, and on JAX. Only `True` compiles on PyTorch.
        track_terms: Whether to sum the terms that `terms()` returns. For custom
            loops: in `fit`, `ConvergenceMonitor` switches this on by itself.
        **kwargs: The arguments of every Keras optimizer, such as `weight_decay`.
    """

    coordinate_state: tuple[str, ...] = ()
    shared_state: tuple[str, ...] = ()
    needs_gradient_norm = False
    # If False, a zero gradient leaves the state alone, so sparse rows can be skipped.
    state_decays = True

    beta_1: Any = 0.0
    beta_2 = 0.0
    epsilon = 0.0
    bias_correction = False

    def __init__(
        self,
        learning_rate: Any = 1e-3,
        *,
        sqrt_decay: bool = False,
        jit_compile: bool | str = "auto",
        track_terms: bool = False,
        **kwargs: Any,
    ) -> None:
        if not callable(learning_rate):
            learning_rate = checks.number("learning_rate", learning_rate)
        super().__init__(learning_rate, **kwargs)
        self._runtime = _Runtime()
        self.sqrt_decay = sqrt_decay
        self.jit_compile = jit_compile
        self.track_terms = track_terms

    def update_state(self, state: Group, gradient: Tensor, t: Tensor) -> Group:
        """Return the new `coordinate_state`, element by element.

        `state` holds its old values, and the `shared_state` of this update.
        """
        raise NotImplementedError(f"{type(self).__name__} must define `update_state`.")

    def update_shared_state(
        self, state: Group, grad_norm_sq: Tensor, t: Tensor
    ) -> Group:
        """Return the new `shared_state`. ‖g‖² is None unless `needs_gradient_norm`."""
        raise NotImplementedError(
            f"{type(self).__name__} must define `update_shared_state`."
        )

    def denominator(self, state: Group, t: Tensor) -> Tensor:
        """Return D_t from both kinds of state, as they are after update t."""
        raise NotImplementedError(f"{type(self).__name__} must define `denominator`.")

    @property
    def epsilon_threshold(self) -> float:
        """The D below which ε is most of it."""
        return 2 * self.epsilon

    def terms(self, optimizer_variables: list[Tensor] | None = None) -> Terms:
        """Return `steps`, the count of tracked updates, and the sums over them.

        Args:
            optimizer_variables: The values from `stateless_apply`, in a JAX loop.
        """
        if not self.built:
            return dict.fromkeys(KEYS, 0)
        limbs = self._runtime.store[0]["term_sums"]
        if optimizer_variables is not None:
            position = next(i for i, v in enumerate(self.variables) if v is limbs)
            limbs = optimizer_variables[position - len(self.variables)]
        return sums.read(limbs)[0]

    def __setattr__(self, name: str, value: Any) -> None:
        value = _checked(name, value)
        if "_runtime" in vars(self) and not name.startswith("_"):
            if name == "beta_1":
                self._check_beta_1(value)
            # Every setting but the learning rate is a constant of the compiled update.
            if name != "learning_rate":
                self._runtime.runners.clear()
        super().__setattr__(name, value)

    def _check_beta_1(self, value: Any) -> None:
        if (
            self.built
            and bool(value)
            and not any("momentum" in g for g in self._runtime.store)
        ):
            raise ValueError(
                "`beta_1` was 0 when this optimizer was built, so it stores no "
                f"momentum. Create a new optimizer. Received: beta_1={value!r}"
            )
        if isinstance(value, Schedule):
            checks.number(
                "beta_1", float(keras.ops.convert_to_numpy(value(0))), below=1
            )

    def build(self, var_list: list[Variable]) -> None:
        if self.built:
            return
        var_list = list(var_list)
        if clash := _RESERVED & {*self.coordinate_state, *self.shared_state}:
            raise ValueError(f"These names of state are reserved: {sorted(clash)}")
        for variable in var_list:
            if not keras.backend.is_float_dtype(variable.dtype):
                raise ValueError(
                    "Only real floating-point variables can be trained. "
                    f"Received: {variable.name} with dtype={variable.dtype}"
                )
        super().build(var_list)

        # The order in which variables are added is the format of saved files.
        dtype = max(map(arithmetic_type, var_list), default="float32")
        count = len(var_list)
        shared = {"calls": keras_private.batch_counter(self)}
        for name, shape, kind, start in [
            # α·c of the last update; negative before the first.
            ("rate", (), dtype, -1),
            ("log_beta_1_product", (), dtype, 0),
            ("term_sums", (sums.LIMBS, count + 1, len(KEYS)), dtype, 0),
            ("first_fault", (count,), "int", 0),
            *((name, (), dtype, 0) for name in self.shared_state),
        ]:
            initializer = keras.initializers.Constant(start)
            shared[name] = self.add_variable(shape, initializer, kind, name=name)
        names = (*(["momentum"] if self.beta_1 else []), *self.coordinate_state)
        self._runtime.store = [shared] + [
            {}
            if getattr(variable, "overwrite_with_gradient", False)
            else {
                "weight": variable,
                **keras_private.base_state(self, i),
                **{
                    name: self.add_variable_from_reference(variable, name)
                    for name in names
                },
            }
            for i, variable in enumerate(var_list)
        ]
        self._restore_pending()

    def _update_all(self, gradients: list[Any]) -> None:
        track = self.track_terms or self._runtime.monitors > 0
        case = track, tuple(g is None for g in gradients)
        if case not in self._runtime.runners:
            self._runtime.runners[case] = self._make_runner(*case)
        runner, parts, by_rows = self._runtime.runners[case]
        gradients = [part.pick(gradients) for part in parts]
        rates = {"learning_rate": self.learning_rate}
        if isinstance(self.beta_1, Schedule):
            rates["beta_1"] = self.beta_1(self.iterations)
        elif callable(self.beta_1):
            rates["beta_1"] = self.beta_1()
        runner.update(gradients, rates, by_rows)

    def _make_runner(self, track: bool, missing: tuple[bool, ...]) -> Any:
        variables = keras_private.model_variables(self)
        decays = [keras_private.decays(self, v) for v in variables]
        parts = divide(variables, decays, missing)
        shared, *groups = self._runtime.store
        if not track:
            unused = ("term_sums", "first_fault")
            shared = {k: v for k, v in shared.items() if k not in unused}
        untouched_rows_rest = not (
            self.beta_1
            or self.use_ema
            or self.gradient_accumulation_steps
            or (self.coordinate_state and (self.state_decays or track))
        )
        by_rows = [untouched_rows_rest and not part.decays for part in parts]
        runner = ops.Runner(
            Update(self, parts, track),
            [shared] + [part.pick(groups) for part in parts if not part.is_stack],
            self.jit_compile,
            keras_private.strategy(self),
            [part.pick(groups) for part in parts if part.is_stack],
        )
        return runner, parts, by_rows

    def save_own_variables(self, store: Any) -> None:
        if self._runtime.pending:
            for i, value in enumerate(self._runtime.pending):
                store[str(i)] = value
        else:
            super().save_own_variables(store)

    def load_own_variables(self, store: Any) -> None:
        count = len(store.keys())
        if self.built or count <= len(self.variables):
            self._runtime.pending = []
            super().load_own_variables(store)
        else:
            # Keras would drop the state of an optimizer that is not built yet.
            self._runtime.pending = [np.array(store[str(i)]) for i in range(count)]
            self._runtime.learning_rate_at_load = self._fixed_learning_rate()

    def _fixed_learning_rate(self) -> float | None:
        fixed = keras_private.has_fixed_learning_rate(self)
        return float(self.learning_rate.numpy()) if fixed else None

    def _restore_pending(self) -> None:
        pending, self._runtime.pending = self._runtime.pending, []
        if not pending:
            return
        if [x.shape for x in pending] != [tuple(v.shape) for v in self.variables]:
            warnings.warn(
                f"Optimizer '{self.name}' starts afresh: the loaded state belongs to "
                "another kind of optimizer, other settings or other variables.",
                stacklevel=2,
            )
            return

        def restore() -> None:
            # A rate that was set after loading is the one the user wants.
            keep_rate = (
                self._fixed_learning_rate() != self._runtime.learning_rate_at_load
            )
            for variable, value in zip(self.variables, pending, strict=True):
                if not (
                    keep_rate and variable is keras_private.learning_rate_source(self)
                ):
                    variable.assign(value)

        ops.run_once(restore)

    def get_config(self) -> dict[str, Any]:
        config: dict[str, Any] = super().get_config()
        for cls in type(self).__mro__:
            if "__init__" not in vars(cls):
                continue
            parameters = list(
                inspect.signature(vars(cls)["__init__"]).parameters.values()
            )
            for parameter in parameters[1:]:
                is_named = parameter.kind not in (
                    parameter.VAR_KEYWORD,
                    parameter.VAR_POSITIONAL,
                )
                if is_named and parameter.name not in config:
                    config[parameter.name] = getattr(self, parameter.name)
            if cls is GeneralizedAdam:
                break
        if callable(config.get("beta_1")):
            config["beta_1"] = keras.saving.serialize_keras_object(self.beta_1)
        return config

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        config = dict(config)
        if isinstance(config.get("beta_1"), dict):
            config["beta_1"] = keras.saving.deserialize_keras_object(
                config["beta_1"], custom_objects
            )
        return super().from_config(config, custom_objects)
