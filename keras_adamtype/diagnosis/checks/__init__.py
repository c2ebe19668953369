"""One function per kind of finding. `docs/findings.md` gives the rules in words."""
