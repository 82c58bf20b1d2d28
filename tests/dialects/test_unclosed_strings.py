"""xDSL's own lexer takes exponential time on these."""

import pytest

from fuser.dialects.text import IRError, parse_module


@pytest.mark.parametrize("before", ["", "fusion.hint [m = 1]\n"])
def test_a_long_unclosed_string_is_refused_at_once(before):
    with pytest.raises(IRError, match="closing string literal"):
        parse_module(before + '"' + "x" * 200 + "\n")
