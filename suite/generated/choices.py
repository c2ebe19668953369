"""The choices that make up a program, and the options that cannot be combined."""

import itertools

CALLBACK_TOOLS = "monitor", "recovery", "recovery_after_resets", "probe"
TOOLS_BEFORE_FIT = "preflight", "investigate", "finder"
RESUMING_TOOLS = "resume_backup", "resume_weights"
PYTHON_STATE = "attribute_counter", "dict_counter", "list_counter", "object_counter"
HOST_NOISE = "numpy_noise", "python_noise", "generator_noise"
NOISE = *HOST_NOISE, "keras_noise", "backend_noise"
# Forms of data that hold a table of numbers, and nothing else.
TABLES = "data_frame", "h5py", "coo_matrix", "shuffling_py_dataset", "augmented_tf_data"
ARRAYS = "arrays", "shuffled_arrays", "sample_weights", "class_weights", "tf_tensors"
DATASETS = "tf_data", "py_dataset", "generator", "data_loader"

# Each choice's first option is its default. No two options share a name.
CHOICES = {
    "tool": (*CALLBACK_TOOLS, *TOOLS_BEFORE_FIT, *RESUMING_TOOLS),
    "interrupt": ("no_interrupt", "ctrl_c", "ctrl_c_twice"),
    "structure": ("sequential", "functional", "subclassed", "unbuilt"),
    "step": ("keras_step", "own_step", "traced_call", "traced_step"),
    "fit": ("keras_fit", "preparing_fit", "pretraining_fit", "looping_fit"),
    "layer": (
        "dense",
        "batch_norm",
        "dropout",
        "stateful_rnn",
        "lora",
        "penalty",
        "torch_module",
        "variable_counter",
        *PYTHON_STATE,
        *NOISE,
    ),
    "loss": ("keras_loss", "variable_loss", "counting_loss", "noisy_loss"),
    "target": ("regression", "classes"),
    "inputs": ("rows", "dicts", "masked", "ragged", "several_lengths"),
    "data": (*ARRAYS, *DATASETS, *TABLES),
    "validation": ("no_validation", "validation_split", "validation_data"),
    "optimizer": ("amsgrad", "adamw_schedule", "auto", "guard", "adam", "sgd"),
    "accumulation": ("no_accumulation", "accumulation"),
    "precision": ("float32", "mixed_float16", "mixed_bfloat16"),
    "steps": ("single_steps", "steps_per_execution"),
    "execution": ("default_execution", "eager", "xla"),
    "callback": ("no_callback", "early_stopping", "rate_scheduler"),
    "before": ("new_model", "called_once", "earlier_fit"),
    "after": ("one_fit", "second_fit", "new_compile", "interrupted_fit"),
}
CHOICE_OF = {option: name for name, options in CHOICES.items() for option in options}

_ONLY_ON = {
    "traced_call": ["tensorflow"],
    "traced_step": ["tensorflow"],
    "ragged": ["tensorflow"],
    "xla": ["tensorflow"],
    "backend_noise": ["tensorflow", "torch"],
    "keras_noise": ["tensorflow", "torch"],
    "eager": ["tensorflow", "jax"],
    "torch_module": ["torch"],
    "data_loader": ["torch"],
}
_NEEDS_PYTHON = *PYTHON_STATE, *HOST_NOISE, "counting_loss", "noisy_loss"
_TRACED = "traced_call", "traced_step"
_BATCHED = *DATASETS, "shuffling_py_dataset", "augmented_tf_data"
_RANDOM_ORDER = "shuffled_arrays", "shuffling_py_dataset", "augmented_tf_data"


def _all_but(choice, *allowed):
    return [option for option in CHOICES[choice] if option not in allowed]


# No option on the left goes with one on the right. These save time only: a program
# that Keras turns out not to support is not counted.
_CONFLICTS = [
    (["ctrl_c", "ctrl_c_twice"], [*CALLBACK_TOOLS, *RESUMING_TOOLS]),
    (["dicts"], ["sequential", "unbuilt"]),
    (["unbuilt"], ["called_once", "earlier_fit", "lora", "pretraining_fit"]),
    (["unbuilt"], ["stateful_rnn"]),
    (_all_but("inputs", "rows"), TABLES),
    (["several_lengths"], _all_but("data", "py_dataset", "generator")),
    (["ragged"], [*_all_but("data", "arrays", "tf_data"), "xla", "probe"]),
    (["validation_split"], [*_BATCHED, "h5py", "coo_matrix"]),
    (["coo_matrix"], ["xla"]),
    (["class_weights"], ["regression"]),
    (["own_step"], ["sample_weights", "class_weights", "looping_fit"]),
    (["auto"], ["rate_scheduler", "finder"]),
    (["adamw_schedule"], ["rate_scheduler"]),
    (["early_stopping"], ["no_validation"]),
    # These would keep the loss from falling far and then rising.
    (["recovery_after_resets"], ["early_stopping", "interrupted_fit", "accumulation"]),
    (["recovery_after_resets"], ["sgd", "auto", "adamw_schedule", "rate_scheduler"]),
    # This `fit` takes arrays, and calls no callbacks.
    (["looping_fit"], _all_but("tool", *TOOLS_BEFORE_FIT)),
    (["looping_fit"], [*_all_but("data", "arrays"), *_all_but("inputs", "rows")]),
    # A checkpoint holds neither Python's state nor any random stream.
    (RESUMING_TOOLS, [*_NEEDS_PYTHON, *NOISE, *_RANDOM_ORDER, "data_loader"]),
    (RESUMING_TOOLS, ["dropout", "stateful_rnn", "variable_loss", "torch_module"]),
    (RESUMING_TOOLS, ["pretraining_fit", "unbuilt", "interrupted_fit", "lora"]),
    # After it has restored a run, Keras starts each later `fit` at that epoch.
    (["resume_backup"], ["second_fit", "new_compile"]),
    # In traced code, a Python counter counts the traces.
    (_NEEDS_PYTHON, _TRACED),
    # A trace keeps its first optimizer, and a layer's loss cannot leave it.
    (["traced_step"], ["new_compile"]),
    (["traced_call"], ["penalty"]),
    # The thread that reads ahead would race the model for NumPy's numbers.
    (["numpy_noise", "noisy_loss"], ["shuffling_py_dataset"]),
]
_CONFLICTS_ON = {
    "tensorflow": [
        (_NEEDS_PYTHON, ["default_execution", "xla"]),
        # A known limit: the monitor traces the step anew, which restarts `tf.random`.
        (["backend_noise"], ["earlier_fit"]),
    ],
    "jax": [
        ([*_NEEDS_PYTHON, "variable_loss"], ["default_execution"]),
        (["variable_loss"], ["own_step"]),
        (["looping_fit"], ["steps_per_execution"]),
        # Run eagerly, JAX would compile their branches again at each step.
        (["accumulation", "mixed_float16"], ["eager"]),
    ],
    "torch": [],
}


def options_on(backend):
    """Return the options of each choice that this back end has."""
    return {
        name: [x for x in options if backend in _ONLY_ON.get(x, [backend])]
        for name, options in CHOICES.items()
    }


def conflicts_on(backend):
    """Return the pairs of options that cannot be combined, each as a frozenset."""
    return {
        frozenset(pair)
        for left, right in [*_CONFLICTS, *_CONFLICTS_ON[backend]]
        for pair in itertools.product(left, right)
    }


def id_of(chosen):
    """Return a program's tool and its options that are no defaults, joined by `+`."""
    return "+".join(
        chosen[name]
        for name, options in CHOICES.items()
        if name == "tool" or chosen[name] != options[0]
    )


def from_id(program_id):
    """Return the option of each choice, for an id such as `monitor+dropout+eager`."""
    named = program_id.split("+")
    if unknown := [option for option in named if option not in CHOICE_OF]:
        raise ValueError(f"There is no such option: {', '.join(unknown)}")
    given = {CHOICE_OF[option]: option for option in named}
    if len(given) < len(named):
        raise ValueError(f"An id has one option of a choice. Received: {program_id}")
    return {name: given.get(name, options[0]) for name, options in CHOICES.items()}
