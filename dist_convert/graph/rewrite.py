"""The rewrite driver: applies the rules, inputs first, until none fires."""

from collections import Counter

from dist_convert.graph.nodes import Expr
from dist_convert.graph.rules import RULES

MAX_STEPS = 100
"""Rules fired in a row on one node. More means that two rules undo each other."""


class Rewriter:
    """The result has the same rows and columns. Its other dimensions may be flattened."""

    def __init__(self) -> None:
        self.fired: Counter[str] = Counter()
        self._done: dict[Expr, Expr] = {}

    def __call__(self, x: Expr) -> Expr:
        if not x.inputs:
            return x
        if (known := self._done.get(x)) is None:
            known = self._done[x] = self._settle(x)
        return known

    def _settle(self, x: Expr) -> Expr:
        for _ in range(MAX_STEPS):
            x = x.map_inputs(self)
            for rule in RULES.get(type(x), ()):
                if (better := rule(x)) is not None:
                    assert (better.rows, better.columns) == (x.rows, x.columns), (rule.__name__, x, better)
                    self.fired[rule.__name__] += 1
                    x = better
                    break
            else:
                return x
        raise RuntimeError(f"the rewrite rules do not settle on {x}")
