"""The one way to touch a user's model and data, which leaves both as they were.

`batches.py` reads `fit`'s data as `fit` would, and `arrays.py` brings it to the host.
`copies.py` copies the model, and `passes.py` runs those batches through the copy.
`building.py` builds the layers early, where `fit` would wait for its first step.
`state.py` lists and saves the variables that a training step changes. `stand_in.py`
bundles a copy with its data, for the functions that run before or after `fit`.
"""
