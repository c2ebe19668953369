"""Runs the checks, and puts causes before their effects."""

import dataclasses
import importlib
import pkgutil
from collections.abc import Iterable
from typing import Any

import numpy as np

from keras_adamtype.checks import kinds
from keras_adamtype.checks.declaration import Check, Evidence, declaration_of
from keras_adamtype.failsafe import FAULT_LOG, warn
from keras_adamtype.records.finding import Finding


def _built_in(name: str) -> Check:
    module = importlib.import_module(f"{kinds.__name__}.{name}")
    return declaration_of(getattr(module, name))


_FOUND = [_built_in(module.name) for module in pkgutil.iter_modules(kinds.__path__)]
BUILT_IN = {each.kind: each for each in sorted(_FOUND, key=lambda each: each.rank)}


class Engine:
    """The built-in checks, and a user's `functions`."""

    def __init__(self, functions: Iterable[Any] = ()) -> None:
        self.checks = dict(BUILT_IN)
        for each in map(declaration_of, functions):
            if self.checks.setdefault(each.kind, each) is not each:
                raise ValueError(f"Two `checks` have the kind {each.kind!r}.")
        self._dropped: set[str] = set()

    @property
    def unchecked(self) -> list[str]:
        """The kinds whose checks have raised."""
        return [f"`{kind}`" for kind in sorted(self._dropped)]

    @np.errstate(all="ignore")
    def examine(
        self, before: list[Finding], ignored: Iterable[str] = (), **facts: Any
    ) -> list[Finding]:
        """Return the findings now, given those of the last call."""
        began = {each.kind: each.step for each in before}
        found = {each.kind: each for each in before if self._keeps(each)}
        # A run that was over at the last call has nothing more to tell our checks.
        is_over = any(self.checks[kind].group == "end" for kind in found)
        if is_over:
            found |= {each.kind: each for each in before if each.kind in BUILT_IN}
        now = facts["training"].step if facts.get("training") else 0
        for check in sorted(self.checks.values(), key=lambda each: each.rank):
            if check.kind in found or (is_over and check.kind in BUILT_IN):
                continue
            earlier = [each for each in found.values() if not each.is_hint]
            names = {n for f in earlier for n in (f.kind, self.checks[f.kind].group)}
            if names.isdisjoint(check.unless) and (
                seen := self._ask(check, facts | {"earlier": self.in_order(earlier)})
            ):
                step = began.get(check.kind, now) if seen.step is None else seen.step
                found[check.kind] = finding = _finding(check, seen, step)
                if not finding.is_hint and check.kind not in ignored:
                    self._explain(finding, found)
        return self.in_order(found.values())

    def _explain(self, cause: Finding, found: dict[str, Finding]) -> None:
        """Drop the guesses that a cause has answered, and point its effects to it."""
        declared = self.checks[cause.kind]
        for kind, effect in [*found.items()]:
            check = self.checks[kind]
            if kind == cause.kind or not {kind, check.group} & {*declared.explains}:
                continue
            if declared.group in check.unless:
                del found[kind]
                continue
            found[kind] = dataclasses.replace(
                effect,
                advice="This is an effect of the first problem: cure that.",
                figures={
                    k: x for k, x in effect.figures.items() if "suggested" not in k
                },
            )

    def in_order(self, findings: Iterable[Finding]) -> list[Finding]:
        """Return problems before hints, and the earlier before the later."""
        return sorted(
            findings, key=lambda f: (f.is_hint, f.step, self.checks[f.kind].rank)
        )

    def _keeps(self, finding: Finding) -> bool:
        check = self.checks.get(finding.kind)
        return bool(check and (check.keeps(finding) or check.kind in self._dropped))

    def _ask(self, check: Check, facts: dict[str, Any]) -> Evidence | None:
        lacks = any(facts.get(n) is None and not spare for n, spare in check.needs)
        if lacks or check.kind in self._dropped:
            return None
        try:
            answer = check.function(*(facts.get(name) for name, _ in check.needs))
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
        return (
            Evidence(answer) if answer and isinstance(answer, str) else answer or None
        )


def _finding(check: Check, seen: Evidence, step: int) -> Finding:
    figures = {name: float(x) for name, x in seen.figures.items()}
    severity = "hint" if seen.is_hint else "problem"
    return Finding(
        check.kind,
        step,
        seen.layers,
        seen.message,
        seen.advice,
        figures,
        check.title,
        severity,
    )


def titled(findings: list[Finding]) -> list[Finding]:
    """Logs of release 0.1 hold no titles."""
    return [
        each
        if each.title or each.kind not in BUILT_IN
        else dataclasses.replace(each, title=BUILT_IN[each.kind].title)
        for each in findings
    ]
