"""Keeps `exclude_from_weight_decay` across saving and loading, which Keras does not."""

import dataclasses
import warnings
from dataclasses import dataclass, field
from typing import Any

from keras_adamtype.backend.parts import path_of
from keras_adamtype.backend.protocol import Variable


@dataclass
class Exclusions:
    """The arguments of `exclude_from_weight_decay`, in a form that a config can hold.

    Attributes:
        names: The patterns given as `var_names`.
        paths: The paths of the variables given as `var_list`.
        positions: Where those variables stand among the optimizer's model variables.
        count: The count of model variables, or None if the optimizer was not built.
        are_loaded: Whether these come from a config, so that `build` must apply them.
    """

    names: list[str] = field(default_factory=list)
    paths: list[str] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    count: int | None = None
    are_loaded: bool = False

    def find(self, variables: list[Variable]) -> list[Variable]:
        """Return the excluded ones among a loaded model's `variables`.

        Loading may change their paths, so they are found by position if their count is
        as it was, and only otherwise by path.
        """
        if self.count == len(variables):
            return [variables[i] for i in self.positions]
        excluded = []
        for path in self.paths:
            matches = [v for v in variables if path_of(v) == path] or [
                v for v in variables if _is_same_but_for_a_prefix(path_of(v), path)
            ]
            if not matches:
                warnings.warn(
                    f"`{path}` was excluded from weight decay, but the optimizer now "
                    "trains no such variable.",
                    stacklevel=2,
                )
            excluded += matches
        return excluded

    def remember(self, excluded: list[Variable], variables: list[Variable]) -> None:
        """Note the paths of `excluded`, and their positions among `variables`."""
        excluded_ids = {id(v) for v in excluded}
        self.positions = [i for i, v in enumerate(variables) if id(v) in excluded_ids]
        self.paths = [path_of(v) for v in excluded]
        self.count = len(variables)

    def as_config(self) -> dict[str, Any]:
        """Return the entry for the optimizer's config, if anything is excluded."""
        saved = dataclasses.asdict(self)
        del saved["are_loaded"]
        return {"weight_decay_exclusions": saved} if self.names or self.paths else {}


def _is_same_but_for_a_prefix(a: str, b: str) -> bool:
    return a.endswith(f"/{b}") or b.endswith(f"/{a}")
