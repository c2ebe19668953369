"""Generates small Keras programs, and checks that this package leaves each unchanged.

A program is one option from each of the `choices`, and `sampling` draws programs that
cover the pairs of options. `models`, `parts` and `data` build one.
`running` runs it with and without its tool, `observing` records what its user could
see, and `comparing` gives the verdict. `study` is the command.
"""
