"""Declares checks, runs them on the facts, and has `order` resolve what they find."""

import dataclasses
import functools
import importlib
import inspect
import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from keras_adamtype.diagnosis.checks import order
from keras_adamtype.failsafe import FAULT_LOG, warn
from keras_adamtype.records.point import Finding

Function = TypeVar("Function", bound=Callable[..., Any])
_FACTS = ("setup", "training", "skips", "earlier")


@dataclass(frozen=True)
class Evidence:
    """What a check has seen. Without a `step`, it began when it was first seen."""

    message: str
    advice: str = ""
    step: int | None = None
    layers: list[str] = field(default_factory=list)
    figures: dict[str, Any] = field(default_factory=dict)
    is_hint: bool = False
    confirmed_by: Collection[str] = ()  # the failures that make a hint a problem


@dataclass(frozen=True)
class Check:
    function: Callable[..., Evidence | str | None]
    kind: str
    title: str
    place: str
    lasts: bool | Callable[[Finding], bool]
    needs: dict[str, bool]  # the fact of each parameter, and whether it is required

    def finding(self, seen: Evidence, step: int) -> Finding:
        return Finding(
            self.kind,
            step if seen.step is None else seen.step,
            seen.layers,
            seen.message,
            seen.advice,
            {name: float(x) for name, x in seen.figures.items()},
            self.title,
            "hint" if seen.is_hint else "problem",
            self.place,
        )


def check(
    kind: str,
    title: str | None = None,
    place: str = "",
    *,
    lasts: bool | Callable[[Finding], bool] = False,
) -> Callable[[Function], Function]:
    """Declare a check, to give to `ConvergenceMonitor(checks=[...])`.

    ```python
    @keras_adamtype.check(kind="too_long", title="Over budget")
    def too_long(training):
        if training.step > 150:
            return "This run was meant to take 150 updates."
    ```

    The function returns a message, or None. Its parameters name the facts that it
    needs. One that takes only `setup` first runs before update 1.

    Args:
        kind: The name in `Finding.kind`, `stop_on` and `ignore`.
        title: The kind in words.
        place: Where the fault is, as in `Finding.place`.
        lasts: Whether a problem stands once found. Otherwise it is withdrawn when the
            check returns None.
    """
    if not (isinstance(kind, str) and re.fullmatch(r"[\w-]+", kind)):
        raise ValueError(
            'Write `@check(kind="a_name")`, in letters, digits and underscores. '
            f"Received: {kind=}"
        )

    def declare(function: Function) -> Function:
        needs = [
            (p.name if p.name in _FACTS else "training", p.default is p.empty)
            for p in inspect.signature(function).parameters.values()
            if p.name in _FACTS or p.default is p.empty
        ]
        if len(needs) > len(dict(needs)):
            raise ValueError(
                f"A check's parameters are any of {', '.join(_FACTS)}. "
                f"Received: {kind}{inspect.signature(function)}"
            )
        declared = Check(function, kind, title or kind, place, lasts, dict(needs))
        vars(function)["declaration"] = declared
        return function

    return declare


@functools.cache
def built_in() -> dict[str, Check]:
    modules = {
        k: importlib.import_module(f"{__package__}.kinds.{k}") for k in order.KINDS
    }
    return {kind: getattr(x, kind).declaration for kind, x in modules.items()}


class Engine:
    """The built-in checks, and a user's `functions`."""

    def __init__(self, functions: Iterable[Any] = ()) -> None:
        self.checks = dict(built_in())
        for function in functions:
            if not isinstance(each := getattr(function, "declaration", None), Check):
                raise ValueError(
                    "`checks` takes functions under `@keras_adamtype.check(kind=...)`. "
                    f"Received: {function!r}"
                )
            if self.checks.setdefault(each.kind, each) is not each:
                raise ValueError(f"Two `checks` have the kind {each.kind!r}.")
        self._dropped: set[str] = set()

    @property
    def unchecked(self) -> list[str]:
        """The kinds whose checks have raised."""
        return [f"`{kind}`" for kind in sorted(self._dropped)]

    @np.errstate(all="ignore")
    def examine(
        self, before: list[Finding], ignored: Collection[str] = (), **facts: Any
    ) -> list[Finding]:
        """Return the findings now, given those of the last call."""
        found, confirmed_by = self._detect(order.KINDS, before, facts)
        found = order.resolve(found, confirmed_by, ignored)
        facts["earlier"] = [each for each in found if not each.is_hint]
        own = [kind for kind in self.checks if kind not in order.KINDS]
        return order.in_order(found + self._detect(own, before, facts)[0])

    def _detect(
        self, kinds: list[str], before: list[Finding], facts: dict[str, Any]
    ) -> tuple[list[Finding], dict[str, Collection[str]]]:
        known, found, confirmed_by = {each.kind: each for each in before}, [], {}
        now = facts["training"].step if facts.get("training") else 0
        for kind in kinds:
            check, old = self.checks[kind], known.get(kind)
            if old and self._keeps(check, old):
                found.append(old)
            elif seen := self._run(check, facts):
                found.append(check.finding(seen, old.step if old else now))
                confirmed_by[kind] = seen.confirmed_by
        return found, confirmed_by

    def _keeps(self, check: Check, finding: Finding) -> bool:
        lasts = check.lasts(finding) if callable(check.lasts) else check.lasts
        return (lasts and not finding.is_hint) or check.kind in self._dropped

    def _run(self, check: Check, facts: dict[str, Any]) -> Evidence | None:
        lacks = any(facts.get(k) is None for k, x in check.needs.items() if x)
        if lacks or check.kind in self._dropped:
            return None
        try:
            answer = check.function(*map(facts.get, check.needs))
            if not isinstance(answer, str | Evidence | None):
                raise TypeError(f"A check returns text or None. Received: {answer!r}")
        except Exception as error:
            FAULT_LOG.debug("Could not check for %s", check.kind, exc_info=True)
            self._dropped.add(check.kind)
            warn(
                f"The check `{check.kind}` could not run, and is dropped; training and "
                f"the other checks go on. {type(error).__name__}: {error}"
            )
            return None
        if isinstance(answer, str):
            return Evidence(answer) if answer else None
        return answer


def titled(findings: list[Finding]) -> list[Finding]:
    """Add the titles and places that earlier releases did not log."""
    known = built_in()
    return [
        dataclasses.replace(
            each, title=known[each.kind].title, place=known[each.kind].place
        )
        if each.kind in known
        else each
        for each in findings
    ]
