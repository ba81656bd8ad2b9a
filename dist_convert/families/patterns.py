"""`targets` and `ignore`, matched against module names as compressed-tensors matches them."""

import functools
from collections.abc import Iterable
from typing import Any

from dist_convert.errors import Refusal

MAX_MATCH_SECONDS = 1


@functools.cache
def _compiled(pattern: str) -> Any:
    import regex  # Unlike re, it can give up on a pattern that backtracks without end.

    try:
        return regex.compile(pattern.removeprefix("re:"))
    except regex.error as error:
        raise Refusal(f"the pattern '{pattern}' is not a regular expression: {error}") from None


def matches(pattern: str, name: str, kind: str) -> bool:
    """A pattern is a whole name, a class such as Linear, or `re:` and an expression anchored at the start."""
    if not pattern.startswith("re:"):
        return pattern in (name, kind)
    try:
        return _compiled(pattern).match(name, timeout=MAX_MATCH_SECONDS) is not None
    except TimeoutError:
        raise Refusal(f"the pattern '{pattern}' takes too long to match") from None


def best_match(patterns: Iterable[str], name: str, kind: str) -> str | None:
    """The name itself, else the first expression in alphabetical order, else the class."""
    found = [pattern for pattern in patterns if matches(pattern, name, kind)]
    return min(found, key=lambda pattern: (pattern != name, pattern == kind, pattern), default=None)


def unmatched(option: str, pattern: str) -> str:
    return (
        f"{option}: '{pattern}' matches no module. Give a whole module name, or an expression "
        "that matches from its start, such as 're:.*down_proj$'"
    )
