"""`fd.explain`: what a call would run, and why.

`levels` compiles the definition again to see its IR on the way down, `endings`, `traffic` and
`timing` work out the facts, and `reports` holds them. `table` and `page` show them.
"""

from fuser.runtime.explain.explanation import Explanation

__all__ = ["Explanation"]
