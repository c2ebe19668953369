"""The variables that weight decay spares, in a form that a config can hold."""

import dataclasses
import warnings
from dataclasses import dataclass, field
from typing import Any

from keras_adamtype.backend.types import Variable


@dataclass
class Exclusions:
    """The arguments of `exclude_from_weight_decay`.

    A loaded model's variables are other objects, perhaps under other paths. They are
    found by position among the `count` that the optimizer was built on, else by path.
    """

    names: list[str] = field(default_factory=list)
    paths: list[str] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    count: int | None = None
    are_loaded: bool = False

    def find(self, variables: list[Variable]) -> list[Variable]:
        if self.count == len(variables):
            return [variables[i] for i in self.positions]
        found = []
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
            found += matches
        return found

    def locate(self, excluded: list[Variable], variables: list[Variable]) -> None:
        wanted = set(map(id, excluded))
        self.positions = [i for i, v in enumerate(variables) if id(v) in wanted]
        self.paths, self.count = [*map(path_of, excluded)], len(variables)

    def as_config(self) -> dict[str, Any]:
        saved = dataclasses.asdict(self)
        del saved["are_loaded"]
        return {"weight_decay_exclusions": saved} if self.names or self.paths else {}


def path_of(variable: Variable) -> str:
    return str(getattr(variable, "path", None) or variable.name)


def _is_same_but_for_a_prefix(a: str, b: str) -> bool:
    return a.endswith(f"/{b}") or b.endswith(f"/{a}")
