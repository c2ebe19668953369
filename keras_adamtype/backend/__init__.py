"""All that differs between TensorFlow, JAX and PyTorch, or that reaches into Keras.

The rest of the package writes its arithmetic once, with `active.ops`, and holds no code
for any one framework. These are the words that it shares with this folder:

    group    A dict of named variables, or of their values. Each model variable has
             one, with its "weight" and its optimizer state, such as "momentum". The
             shared group has the state that belongs to no one model variable.
    store    A list of groups, the shared one first: all that an update may touch.
    program  A function `(store, inputs) -> (new store, outputs)`. It sees tensors
             and no variables, so every back end can run or compile it.
    runner   Reads the variables of a store, calls a program on their values, and
             writes back what it returns. Each back end has its own.
    part     What an update treats as one tensor: a model variable, or a stack.
    stack    Small variables that the runner joins before the program and separates
             after it, so that a single operation updates them all.
    bundle   Small variables that a program joins only to measure them. Nothing is
             written back.
    buffer   State that an update writes, but that Keras neither tracks nor saves.

One update goes this way, from `optimizer.apply` to a chart:

    1. `whole_update.py` gets all gradients from Keras in one call.
    2. `optimizers/programs.py` finds the program for the current settings. The first
       time, it divides the variables into parts (`parts.py`) and makes a runner.
    3. The runner (`<back end>/running.py`) sums the replicas' gradients if Keras has
       left that to it, joins the stacks, and calls the program.
    4. The program (`optimizers/update.py`) clips the gradients, adds the convergence
       terms to sums in the shared group, and computes the new weights and state.
    5. The runner writes the results to the variables. The sums stay on the device.
    6. When a point is due, `terms/reader.py` copies the sums to the host, and
       `terms/charts.py` makes TensorBoard's charts of them.

The other modules:

    protocol, active    What a back end offers, and the one in use.
    xla, platform       The forms that a computation takes for a CPU or an accelerator.
    fit_hook, fit_data  The wrapper on `Model.fit`, and the sizes of the data it gets.
    train_function      Runs our code around each training step.
    loss_observer       Reads the loss of each training step.
    model_state         Finds the variables that a forward pass may change.
    keras_private       Uses of Keras' private attributes.
    patches             Temporary changes to a user's objects.
    remote              Log folders at addresses such as `gs://`.
"""

# Importing Keras imports our optimizers, so it must not happen halfway through a
# module of this package that they need.
import keras  # noqa: F401
