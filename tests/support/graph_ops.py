"""The steps of a random graph. Each has two meanings: in plain torch, and through `fd.ops`.

No step names a size that can change, so one definition serves several sets of shapes.
"""

import torch

import fuser

DATA_TYPES = {
    torch.bool: fuser.DataType.Bool,
    torch.int32: fuser.DataType.Int32,
    torch.int64: fuser.DataType.Int,
    torch.float16: fuser.DataType.Half,
    torch.bfloat16: fuser.DataType.BFloat16,
    torch.float32: fuser.DataType.Float,
    torch.float64: fuser.DataType.Double,
}


def common_dtype(*dtypes):
    """Arithmetic is done in a type on which both sides' promotion rules agree."""
    if torch.float64 in dtypes:
        return torch.float64
    return torch.float32 if any(dtype.is_floating_point for dtype in dtypes) else torch.int64


def _replaced(items, position, *new):
    return [*items[:position], *new, *items[position + 1 :]]


class Steps:
    """The steps that are made of others."""

    def unary(self, x, name, dtype):
        return self.call(name, self.cast(x, dtype))

    def binary(self, x, y, name, dtype):
        return self.call(name, self.cast(x, dtype), self.cast(y, dtype))

    def with_number(self, x, name, number, dtype):
        return self.call(name, self.cast(x, dtype), number)

    def select(self, test, x, y, dtype):
        return self.call("where", self.call("gt", test, 0), *(self.cast(v, dtype) for v in (x, y)))

    def merge(self, x, dim, infer):
        shape = self.shape(x)
        size = -1 if infer else self.size_op("mul", shape[dim], shape[dim + 1])
        return self.reshape(x, [*shape[:dim], size, *shape[dim + 2 :]])

    def split(self, x, dim, factor, is_inner):
        shape = self.shape(x)
        rest = self.size_op("div", shape[dim], factor)
        return self.reshape(
            x, _replaced(shape, dim, *((rest, factor) if is_inner else (factor, rest)))
        )

    def reshuffle(self, x, order):
        shape = self.shape(x)
        return self.reshape(x, [shape[dim] for dim in order])

    def reshape_like(self, x, like):
        return self.reshape(x, self.shape(like))

    def stretch(self, x, like, position, dim):
        """Adds a dimension as long as dimension `dim` of `like`."""
        shape = self.shape(x)
        dims = [d for d in range(len(shape) + 1) if d != position]
        return self.broadcast(
            x, [*shape[:position], self.shape(like)[dim], *shape[position:]], dims
        )

    def unsqueeze(self, x, position):
        shape = self.shape(x)
        return self.reshape(x, [*shape[:position], 1, *shape[position:]])

    def narrow(self, x, dim, start, end, step):
        """A bound is a number, counted from the end if negative, or "half", or "end"."""
        size = self.shape(x)[dim]

        def bound(mark):
            if isinstance(mark, str):
                return self.size_op("div", size, 2) if mark == "half" else size
            return mark if mark >= 0 else self.size_op("add", size, mark)

        return self.slice(x, dim, bound(start), bound(end), step)

    def fit(self, x, like, skip, fill):
        """Pads or trims every dimension but `skip` to the size it has in `like`."""
        widths = []
        for dim, (size, wanted) in enumerate(zip(self.shape(x), self.shape(like))):
            widths[:0] = 0, 0 if dim == skip else self.size_op("sub", wanted, size)
        return self.pad(x, widths, fill)

    def slide(self, x, dim, taps, step, start, divisor):
        """As many windows as `dim` has elements. With `taps`, each has a dimension of its own."""
        sizes, steps = [self.shape(x)[dim], *taps], [step, *[1] * len(taps)]
        return self.window(x, dim, sizes, steps, start, divisor)

    def rejoin(self, x, dim, cut, swap):
        parts = [self.narrow(x, dim, 0, cut, 1), self.narrow(x, dim, cut, "end", 1)]
        return self.cat(*(parts[::-1] if swap else parts), dim=dim)

    def gather_wrapped(self, x, index, dim):
        wrapped = self.call("remainder", self.cast(index, torch.int64), self.shape(x)[dim])
        return self.gather(x, wrapped, dim)

    def scatter_wrapped(self, x, index, update, dim, name, dtype):
        wrapped = self.call("remainder", self.cast(index, torch.int64), self.shape(x)[dim])
        return self.scatter(self.cast(x, dtype), wrapped, self.cast(update, dtype), dim, name)

    def center(self, x, name, dims, dtype):
        x = self.cast(x, dtype)
        return self.call("sub", x, self.reduce(x, name, dims, True, dtype))

    def softmax(self, x, dims):
        weights = self.call("exp", self.center(x, "max", dims, torch.float32))
        return self.call("div", weights, self.reduce(weights, "sum", dims, True, torch.float32))

    def standardize(self, x, dims):
        x = self.cast(x, torch.float32)
        variance, mean = self.var_mean(x, dims)
        scale = self.call("rsqrt", self.call("add", variance, 1.0))
        return self.call("mul", self.call("sub", x, mean), scale)


class OnTorch(Steps):
    def call(self, name, *args):
        if name in ("maximum", "minimum") and not isinstance(args[1], torch.Tensor):
            args = args[0], args[0].new_tensor(args[1])
        return getattr(torch, name)(*args)

    def size_op(self, name, a, b):
        return a // b if name == "div" else getattr(a, f"__{name}__")(b)

    def shape(self, x):
        return list(x.shape)

    def cast(self, x, dtype):
        if x.is_floating_point() and not dtype.is_floating_point and not x.isfinite().all():
            raise RuntimeError("no integer stands for NaN or infinity")
        return x.to(dtype)

    def reshape(self, x, shape):
        return x.reshape(shape)

    def broadcast(self, x, shape, dims):
        sizes = dict(zip(dims, x.shape))
        return x.reshape([sizes.get(dim, 1) for dim in range(len(shape))]).expand(shape)

    def permute(self, x, order):
        return x.permute(order)

    def slice(self, x, dim, start, end, step):
        if not 0 <= start <= end:
            raise RuntimeError("the bounds are out of order")
        return x[(slice(None),) * dim + (slice(start, end, step),)]

    def pad(self, x, widths, fill):
        return torch.nn.functional.pad(x, widths, value=fill)

    def window(self, x, dim, sizes, steps, start, divisor):
        places = torch.tensor(start, device=x.device)
        for size, step in zip(sizes, steps):
            places = places[..., None] + step * torch.arange(size, device=x.device)
        if not x.shape[dim]:
            raise RuntimeError("there is no nearest element")
        return x[(slice(None),) * dim + ((places // divisor).clamp(0, x.shape[dim] - 1),)]

    def cat(self, *parts, dim):
        return torch.cat([self.cast(part, parts[0].dtype) for part in parts], dim)

    def gather(self, x, index, dim):
        if any(a > b for d, (a, b) in enumerate(zip(index.shape, x.shape)) if d != dim):
            raise RuntimeError("torch skips this check for an empty index")
        return x.gather(dim, index.long())

    def scatter(self, x, index, update, dim, name):
        """An index of rank 1 names slices."""
        if index.ndim < x.ndim:
            return x.index_add(dim, index, update)
        if index.shape != update.shape or [*update.shape] != _replaced(
            x.shape, dim, index.shape[dim]
        ):
            raise RuntimeError("fuser wants equal sizes")
        return x.scatter_reduce(dim, index, update, name if name == "sum" else f"a{name}")

    def reduce(self, x, name, dims, keepdim, dtype):
        function = {"sum": torch.sum, "max": torch.amax, "min": torch.amin}[name]
        return function(x.to(dtype), dims, keepdim)

    def scan(self, x, name, dim, dtype):
        result = getattr(torch, name)(x.to(dtype), dim)
        return result if name == "cumsum" else result.values

    def locate(self, x, name, dim, keepdim):
        return getattr(torch, name)(x.double(), dim, keepdim)

    def sort(self, x, dim, descending, result):
        return x.sort(dim=dim, descending=descending, stable=True)[result]

    def top(self, x, k, dim, largest):
        return x.sort(dim=dim, descending=largest).values.narrow(dim, 0, k)

    def var_mean(self, x, dims):
        if not (x.numel() and x.isfinite().all()):
            raise RuntimeError("the variance is not defined")
        return [v.float() for v in torch.var_mean(x.double(), dims, correction=0, keepdim=True)]

    def matmul(self, x, y):
        return (x.double() @ y.double().mT).float()

    def segment_set(self, x):
        return x


class OnFuser(Steps):
    def __init__(self, fd):
        self.fd, self.ops = fd, fd.ops

    def call(self, name, *args):
        return getattr(self.ops, name)(*args)

    size_op = call

    def shape(self, x):
        return list(self.ops.shape(x))

    def cast(self, x, dtype):
        return self.ops.cast(x, DATA_TYPES[dtype])

    def reshape(self, x, shape):
        return self.ops.reshape(x, shape)

    def broadcast(self, x, shape, dims):
        return self.ops.broadcast_in_dim(x, shape, dims)

    def permute(self, x, order):
        return self.ops.permute(x, order)

    def slice(self, x, dim, start, end, step):
        starts, steps = _replaced([0] * x.ndim, dim, start), _replaced([1] * x.ndim, dim, step)
        return self.ops.slice(x, starts, _replaced(self.shape(x), dim, end), steps)

    def pad(self, x, widths, fill):
        return self.ops.pad(x, widths, self.fd.define_scalar(fill, x.dtype()))

    def window(self, x, dim, sizes, steps, start, divisor):
        return self.ops.window(x, dim, sizes, steps, start, divisor)

    def cat(self, *parts, dim):
        return self.ops.cat([self.ops.cast(part, parts[0].dtype()) for part in parts], dim)

    def gather(self, x, index, dim):
        return self.ops.gather(x, index, dim)

    def scatter(self, x, index, update, dim, name):
        if index.ndim < x.ndim:
            return self.ops.index_add(x, index, update, dim)
        return self.ops.scatter_reduce(x, index, update, dim, name)

    def reduce(self, x, name, dims, keepdim, dtype):
        return getattr(self.ops, name)(self.cast(x, dtype), dims, keepdim)

    def scan(self, x, name, dim, dtype):
        # As in nvFuser, an expanded dimension is refused. A cat hides that it is one.
        return getattr(self.ops, name)(self.ops.cat([self.cast(x, dtype)], dim), dim)

    def locate(self, x, name, dim, keepdim):
        return getattr(self.ops, name)(x, dim, keepdim)

    def sort(self, x, dim, descending, result):
        return self.ops.sort(x, dim, descending)[result]

    def top(self, x, k, dim, largest):
        return self.ops.topk(x, k, dim, largest, sorted=True)[0]

    def var_mean(self, x, dims):
        return self.ops.var_mean(x, dims, 0, True)

    def matmul(self, x, y):
        x, y = (self.cast(operand, torch.float64) for operand in (x, y))
        return self.cast(self.ops.matmul(x, self.permute(y, [1, 0])), torch.float32)

    def segment_set(self, x):
        return self.ops.segment_set(x)
