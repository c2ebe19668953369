"""Experiments on a copy of a model: `preflight`, `find_learning_rate`, `investigate`.

Each entry point takes the arguments of `fit`. `preflight` inspects the model and the
data without training. The other two read batches into an `Experiment` (`runner`), which
runs trials: short training runs that all start from the same weights.

`finder` lets `search` choose the learning rates to try. `investigation` tries the
changes in `swaps`, compares the results with `scoring`, and asks `shortcuts` whether
the output depends on something that it must not. `early_stopping` tells it how long the
real run would be.
"""
