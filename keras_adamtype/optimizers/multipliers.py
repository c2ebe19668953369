"""`rate_multipliers`: a factor on the learning rate, chosen by each variable's path."""

import re
from collections.abc import Mapping
from typing import Any

from keras_adamtype import ensure

_PATHS_TO_SHOW = 12


def checked(name: str, value: Any) -> dict[str, float] | None:
    """Return the argument as a plain dict, or raise if a key or a factor is unfit."""
    if value is None:
        return None
    if not (isinstance(value, Mapping) and all(isinstance(k, str) for k in value)):
        raise ValueError(
            f"`{name}` must be a dict from regular expressions to numbers, such as "
            f'{{"backbone/": 0.1}}. Received: {name}={value!r}'
        )
    for key in value:
        try:
            re.compile(key)
        except re.error as error:
            raise ValueError(
                f"The key {key!r} of `{name}` is no regular expression: {error}."
            ) from None
    return {
        key: ensure.number(f"{name}[{key!r}]", factor, positive=True)
        for key, factor in value.items()
    }


def by_variable(multipliers: Mapping[str, float], paths: list[str]) -> list[float]:
    """Return each variable's factor: that of the first key in its path, or else 1."""
    for key in multipliers:
        if not any(re.search(key, path) for path in paths):
            shown = paths[:_PATHS_TO_SHOW] + ["…"] * (len(paths) > _PATHS_TO_SHOW)
            raise ValueError(
                f"The key {key!r} of `rate_multipliers` matches no trainable variable. "
                f"Their paths are: {', '.join(shown)}"
            )
    return [
        next((x for key, x in multipliers.items() if re.search(key, path)), 1.0)
        for path in paths
    ]
