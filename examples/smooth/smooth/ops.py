from fuser.extend import Value, register_op, where


@register_op("smooth.squareplus")
def squareplus(x: Value) -> Value:
    """(x + sqrt(x^2 + 4)) / 2, a smooth relu. For x < 0 that would cancel, but f(x) f(-x) = 1."""
    upper = (x.abs() + (x * x + 4).sqrt()) * 0.5
    return where(x < 0, 1 / upper, upper)
