"""The table for JAX or TensorFlow: our steps beside Keras' and Optax's."""

import functools
import math

import keras

import keras_adamtype
from benchmarks.gpu import compiler, models, steps

MOST_PASSES, MOST_OPERATIONS = 13, 1.5
# Keras' SGD reads a kernel and its gradient, and writes the kernel.
_PASSES_OF_SGD = 3
_KERNEL_BYTES = 4 * math.prod(models.KERNEL)
_KERAS = functools.partial(keras.optimizers.Adam, amsgrad=True)
_OPTIONS = {
    '"auto"': {"learning_rate": "auto"},
    "guard": {"guard": True},
    "16-bit state": {"state_dtype": "bfloat16"},
}


def _steps(build, rules):
    """Yield each one's name and module. Keras' comes first."""
    yield "Keras", steps.of_fit(*build(_KERAS()))
    yield "Keras, monitored", steps.of_fit(*build(_KERAS()), is_monitored=True)
    if keras.backend.backend() == "jax":
        yield "Optax", steps.of_optax(*build(_KERAS()))
    for name, options in _OPTIONS.items():
        yield (
            f"AMSGrad, {name}",
            steps.of_fit(*build(keras_adamtype.AMSGrad(**options))),
        )
    for name in dict.fromkeys(["AMSGrad", *rules]):
        rule = getattr(keras_adamtype, name)
        yield name, steps.of_fit(*build(rule()))
        yield f"{name}, monitored", steps.of_fit(*build(rule()), is_monitored=True)


def _counts(module):
    return {
        x: compiler.Counts.of(*compiler.compiled(module, x)) for x in compiler.DEVICES
    }


def table(rules):
    rows, rules = [], rules or models.RULES
    of_sgd = _counts(steps.of_fit(*models.kernel(keras.optimizers.SGD())))
    for build in models.kernel, models.residual, models.cnn, models.dense:
        is_for_all = build in (models.kernel, models.residual)
        counted = {k: _counts(x) for k, x in _steps(build, rules if is_for_all else [])}
        model = build(_KERAS())[0]
        sizes = {math.prod(v.shape) for v in model.trainable_variables}
        for device in compiler.DEVICES:
            for name, by_device in counted.items():
                counts, peer = by_device[device], counted["Keras"][device]
                extra = (counts.traffic - of_sgd[device].traffic) / _KERNEL_BYTES
                passes = round(_PASSES_OF_SGD + extra, 1)
                row = {
                    "Model": build.__name__,
                    "Device": device,
                    "Step": name,
                    "Passes": passes if build is models.kernel else "",
                    "Operations": counts.operations,
                    "Over Keras'": round(counts.operations / peer.operations, 2),
                    "Copies": len(counts.copied),
                    "Of state": sum(size in sizes for size in counts.copied),
                    "Conditionals, loops": counts.control_flow,
                    "Temporary MB": round(counts.temporary_bytes / 1e6),
                }
                rows.append(
                    row
                    | {
                        "Past the bound": _excess(
                            row, sum(n in sizes for n in peer.copied)
                        )
                    }
                )
    return rows


def _excess(row, copied_by_keras):
    if row["Device"] != "H100" or row["Step"].startswith(("Keras", "Optax")):
        return ""
    if row["Step"].startswith("SOAP"):
        # Its matrix products are its purpose, and its one conditional is the renewal.
        return "conditionals" * (row["Conditionals, loops"] > 1)
    is_past = {
        "passes": row["Step"] == "AMSGrad, monitored"
        and round(row["Passes"] or 0) > MOST_PASSES,
        "copies": row["Step"] == "AMSGrad, monitored"
        and row["Of state"] > copied_by_keras,
        "operations": row["Model"] == "residual"
        and row["Over Keras'"] > MOST_OPERATIONS,
        "conditionals": row["Conditionals, loops"],
    }
    return ", ".join(name for name in is_past if is_past[name])
