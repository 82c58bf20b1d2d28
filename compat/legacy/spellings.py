"""Calls in their older spellings, as calls of the current ones. All handles here are the core's."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from itertools import takewhile
from typing import Any

from fuser.compat.common.attention import with_dropout_fourth
from fuser.frontend.builder import Builder
from fuser.frontend.graph.data_type import DataType
from fuser.frontend.graph.handles import Operand, Val, type_of, wrap_dim
from fuser.frontend.graph.layouts import Contiguity
from fuser.frontend.scheduling.handles import TensorView

_AXES = {"axes": "dims", "axis": "dim"}
_RENAMED = {
    **dict.fromkeys(("sum", "prod", "max", "min"), _AXES),
    **{name: {"axes": "dims"} for name in ("var", "var_mean")},
    **{name: {"arg1": "arg"} for name in ("gather", "scatter", "take_along_axis")},
    "full": {"size": "shape", "arg": "fill_value"},
    "triu": {"input": "arg"},
    "define_tensor": {"symbolic_sizes": "shape"},
    "define_scalar": {"val": "value"},
}


class Spellings:
    """Gives the ops of every generation through `op`, and has the calls that define inputs."""

    def __init__(self, core: Builder, is_early: bool) -> None:
        self._core, self._ops = core, core.ops
        self.is_early = is_early
        """Whether the script is known to be from before May 2023, when `div` changed."""

    def op(self, name: str) -> Callable[..., Any]:
        """Raises `AttributeError` for a name that no generation has."""
        function = getattr(self, f"_op_{name}", None) or getattr(self._ops, name)
        return lambda *args, **kwargs: function(*args, **_rename(name, kwargs))

    def define_tensor(self, *args: Any, **kwargs: Any) -> TensorView:
        kwargs = _rename("define_tensor", kwargs)
        if "ndims" in kwargs or (args and isinstance(args[0], int)):
            return self._tensor_of_rank(*args, **kwargs)
        has_flags = len(args) > 1 and all(type(flag) is not int for flag in _items(args[1]))
        if "contiguous" in kwargs or (self.is_early and has_flags):
            return self._tensor_from_contiguous(*args, **kwargs)
        return self._core.define_tensor(*args, **kwargs)

    def define_scalar(self, *args: Any, **kwargs: Any) -> Val:
        return self._core.define_scalar(*args, **_rename("define_scalar", kwargs))

    def add_output(
        self,
        output: TensorView,
        alias_input: TensorView | Sequence[int] | None = None,
        *,
        stride_order: Sequence[int] | None = None,
    ) -> None:
        if isinstance(alias_input, Sequence):
            alias_input, stride_order = None, alias_input
        if stride_order is not None and alias_input is not None:
            raise TypeError("add_output: give either alias_input or stride_order")
        if stride_order:
            output = self._ops.stride_order(output, stride_order)
        self._core.add_output(output, alias_input)

    def _tensor_of_rank(
        self, ndims: int, dtype: DataType = DataType.Float, is_cpu: bool = False
    ) -> TensorView:
        if ndims < 0:
            raise RuntimeError(f"define_tensor: ndims cannot be negative, got {ndims}")
        return self._tensor_from_contiguous([-1] * ndims, [False] * ndims, dtype, is_cpu)

    def _tensor_from_contiguous(
        self,
        shape: Sequence[int],
        contiguous: Contiguity,
        dtype: DataType = DataType.Float,
        is_cpu: bool = False,
    ) -> TensorView:
        """A dimension of size 1 could have a flag. If that is False, its stride is arbitrary, and
        so is that of the dimension before it."""
        if len(contiguous) == len(shape):
            pairs = list(zip(shape, contiguous))

            def flag(dim: int) -> bool | None:
                ones = takewhile(lambda pair: pair[0] == 1, pairs[dim + 1 :])
                return contiguous[dim] and all(own is not False for _, own in ones)

            contiguous = [None if size == 1 else flag(dim) for dim, size in enumerate(shape)]
        tensor = self._core.define_tensor(shape, contiguous, dtype, is_cpu)
        self.is_early = True
        return tensor

    def _op_div(self, a: Operand, b: Operand, /) -> Val:
        return self._ops.truediv(a, b) if self.is_early else self._ops.div(a, b)

    def _op_at(self, arg: Sequence[Val | int], index: int) -> Val:
        item = arg[wrap_dim(index, len(arg), "at")]
        return item if isinstance(item, Val) else self._core.define_scalar(item)

    def _op_view(
        self, arg: TensorView, original_shape: Sequence[int], new_shape: Sequence[Operand]
    ) -> TensorView:
        _check_rank(arg, original_shape, "reshape")
        return self._ops.reshape(arg, new_shape=new_shape)

    def _op_reshape(self, *args: Any, **kwargs: Any) -> TensorView:
        is_old = len(args) + len(kwargs) == 3
        return self._op_view(*args, **kwargs) if is_old else self._ops.reshape(*args, **kwargs)

    def _op_squeeze(self, *args: Any, **kwargs: Any) -> TensorView:
        has_third = len(args) > 2 and not isinstance(args[2], bool)
        has_both = len(args) == 2 and kwargs.keys() & {"dim", "dims"}
        if has_third or has_both or "original_shape" in kwargs:
            return self._squeeze_by_shape(*args, **kwargs)
        return self._ops.squeeze(*args, **kwargs)

    def _squeeze_by_shape(
        self,
        arg: TensorView,
        original_shape: Sequence[int],
        dims: int | Sequence[int] = (),
        dim: int | None = None,
    ) -> TensorView:
        """`original_shape` vouches for dimensions that were declared -1, hence the reshape."""
        _check_rank(arg, original_shape, "squeeze")
        gone = {wrap_dim(d, arg.ndim, "squeeze") for d in _items(dims if dim is None else dim)}
        for each in sorted(gone):
            if original_shape[each] != 1:
                raise RuntimeError(f"squeeze: dimension {each} has size {original_shape[each]}")
        sizes = [size for d, size in enumerate(arg.shape()) if d not in gone]
        return self._ops.reshape(arg, new_shape=sizes)

    def _op_broadcast_in_dim(
        self,
        arg: TensorView,
        shape: Sequence[Operand] | None = None,
        broadcast_dims: Sequence[int] | None = None,
        *,
        output_shape: Sequence[Operand] | None = None,
    ) -> TensorView:
        sizes = output_shape if shape is None else shape
        if sizes is None or broadcast_dims is None or (shape and output_shape):
            raise TypeError("broadcast_in_dim: expected arg, shape and broadcast_dims")
        dims = [wrap_dim(dim, len(sizes), "broadcast_in_dim") for dim in broadcast_dims]
        if dims != sorted(dims):
            raise RuntimeError(f"broadcast_in_dim: broadcast_dims must ascend, got {dims}")
        if isinstance(arg, TensorView) and (self.is_early or shape is None):
            # An `output_shape` did not fix the sizes that the operand brings along.
            kept = {dim for dim, size in zip(dims, type_of(arg).shape) if size != 1}
            sizes = [-1 if dim in kept else size for dim, size in enumerate(sizes)]
        return self._ops.broadcast_in_dim(arg, shape=sizes, broadcast_dims=dims)

    def _op_uniform(self, *args: Any, **kwargs: Any) -> Any:
        return _with_dtype_fourth(self._ops.uniform, *args, **kwargs)

    def _op_normal(self, *args: Any, **kwargs: Any) -> Any:
        return _with_dtype_fourth(self._ops.normal, *args, **kwargs)

    def _op_sdpfa_fwd(self, *args: Any, **kwargs: Any) -> Any:
        is_current = len(args) > 6 or any(isinstance(arg, TensorView) for arg in args[3:5])
        if is_current:
            return self._ops.sdpfa_fwd(*args, **kwargs)
        return with_dropout_fourth(self._ops.sdpfa_fwd, *args, **kwargs)


def _with_dtype_fourth(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return op(*args[:3], dtype=args[3], **kwargs) if len(args) == 4 else op(*args, **kwargs)


def _rename(name: str, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    new_names = _RENAMED.get(name, {})
    renamed = {new_names.get(key, key): value for key, value in kwargs.items()}
    if len(renamed) != len(kwargs):
        raise TypeError(f"{name}: got one argument in two spellings among {', '.join(kwargs)}")
    return renamed


def _items(value: Any) -> Sequence[Any]:
    return value if isinstance(value, Sequence) else [value]


def _check_rank(arg: TensorView, original_shape: Sequence[int], op: str) -> None:
    if not isinstance(arg, TensorView):
        raise TypeError(f"{op}: expected a tensor of this definition, got {arg!r}")
    if len(original_shape) != arg.ndim:
        raise RuntimeError(f"{op}: original_shape must have {arg.ndim} sizes, got {original_shape}")
