"""A cat of many inputs, each with a size of its own."""

import pytest
import torch
from support import define, randn

from fuser.dialects.common import expr
from fuser.runtime.program import clear_caches


@pytest.mark.slow
def test_a_long_cat_takes_little_index_arithmetic(monkeypatch):
    """The work is counted in the terms of all the expressions that are made: about 520,000."""
    terms, new = [], expr.Expr.__new__
    monkeypatch.setattr(expr.Expr, "__new__", lambda cls, t: terms.append(len(t)) or new(cls, t))
    clear_caches()
    parts = [randn(2, 3 + number % 5) for number in range(160)]
    fd = define(lambda ops, *parts: ops.cat(list(parts), 1), parts)
    assert torch.equal(fd.execute(parts)[0], torch.cat(parts, 1))
    assert sum(terms) < 800_000
