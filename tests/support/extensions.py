"""Lets a test register ops, passes and rules that no other test sees."""

import pytest

from fuser.dialects.fusion import elementwise, ops, registered
from fuser.frontend.torch_backend.aten import decompose, objections, rules
from fuser.passes.extensions import registry


@pytest.fixture(autouse=True)
def fresh_registries():
    tables = [
        elementwise.ELEMENTWISE,
        ops.ELEMENTWISE_OPS,
        registered.FORMULAS,
        registry.REGISTERED,
        rules.RULES,
        rules.REGISTERED,
    ]
    copies = [table.copy() for table in tables]
    yield
    for table, copy in zip(tables, copies):
        table.clear()
        table.update(copy)
    decompose.decompositions.cache_clear()
    objections.forget_objections()
