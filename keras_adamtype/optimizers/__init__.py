"""The optimizers: Algorithm 1 of Chen et al., its rules, and its convergence terms.

Every optimizer here takes the same step, x ← x − (α·c/D)·m, where α is the learning
rate, c the bias correction and m the momentum. A *rule* supplies only the denominator D
and the state behind it. e = α·c/D is the *effective stepsize*, and the *terms* are sums
of it over the run, such as Σ‖e·g‖² and Σ‖e − e_prev‖₁, which bound the convergence.

One update, from `apply` to a chart:

1. Keras' `apply` reaches `GeneralizedAdam._update_all` (`base.py`), which reads the
   schedules and asks `programs.py` for the compiled update.
2. The back end reads the variables into a *store*, and calls `Update` (`update.py`) on
   it. Start reading there: it explains the store, and `_step` shows the order of work.
3. `guard.py`, `clipping.py` and `auto_rate.py` act on the gradients and on the learning
   rate, each only if it is switched on.
4. `sums.py` adds this update's terms to the `term_sums` variable, and `trace.py` notes
   its gradient norms and step sizes. Both stay on the device.
5. `algorithm.py` takes the step, with D from the rule (`rules.py`). The back end writes
   the new store to the variables.
6. Every so often `terms/reader.py` copies the sums and the trace to the host, and
   `terms/charts.py` turns them into TensorBoard charts.

Keras' own optimizers take their own step. For them `stock.py` supplies a rule, and
`update.Observation` does step 4 alone.

The other modules:

    soap, bases        SOAP, which takes Adam's step in rotated coordinates
    interface          `Rule`, which lists what a rule may define
    custom_rules       how a user's rule is called safely
    conformance        `check_rule`, which tests a user's rule
    signatures         the types of the constructors' arguments
    arguments          their help and their ranges
    foreign_arguments  the error for another library's argument
    conversion         `from_keras`
    saving             restoring state by position, also from earlier releases
    exclusions         saving what is excluded from weight decay
    multipliers        `rate_multipliers`, the learning rates by layer
    rounding           state in bfloat16
    guarded_fit        what the guard does around `fit`
    auto_*             `learning_rate="auto"`
    schedules          reading and scaling a learning-rate schedule
    warm_up            an optimizer's built-in warm-up
"""

# Importing the rules registers them with Keras. Keras comes first, since importing it
# imports this package, which must then not be halfway through a module.
import keras  # noqa: F401

from keras_adamtype.optimizers import rules, schedules, soap  # noqa: F401
