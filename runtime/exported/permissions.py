"""The operators that a file may name: those that only compute, and those that its user vouches for.

A file can pass an operator nothing but tensors, plain data, its own graphs and other permitted
operators. So `call` and the ops of control flow reach no other code.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable

from xdsl.dialects.builtin import ModuleOp

from fuser.dialects.fusion.opaque import OpaqueOp
from fuser.runtime.common.files import SavedFileError
from fuser.runtime.common.torch_private import OpOverload, is_dispatched
from fuser.runtime.library.operators import FUNCTIONS, find_operator, in_torch

_TORCHS_OWN = "aten", "prims"
_OURS = {*FUNCTIONS, "fuser.keys.default"} - {"stream.enter", "stream.leave"}
_HIGHER_ORDER = {
    f"higher_order.{name}"
    for name in """
        auto_functionalized auto_functionalized_v2 cond invoke_subgraph map_impl scan while_loop
        while_loop_stack_output with_effects
    """.split()  # noqa: SIM905
}
# These use files or the terminal, run autograd's hooks, or change the state of the process.
_WITH_EFFECTS = {
    "_backward",
    "_cufft_clear_plan_cache",
    "_cufft_set_plan_cache_max_size",
    "_print",
    "from_file",
}


def operators_of(module: ModuleOp) -> list[str]:
    return sorted({op.operator.data for op in module.walk() if isinstance(op, OpaqueOp)})


def is_custom(name: str) -> bool:
    """Whether it is an op of some library, of which we cannot know what it does."""
    namespace = name.partition(".")[0]
    is_known = namespace in (*_TORCHS_OWN, "fuser", "higher_order", "streams")
    return name.count(".") == 2 and not is_known


def only_computes(name: str) -> bool:
    if name in _OURS or name in _HIGHER_ORDER:
        return True
    parts = name.split(".")
    if len(parts) != 3 or parts[0] not in _TORCHS_OWN or parts[1] in _WITH_EFFECTS:
        return False
    # TorchScript's builtins, such as `aten.save`, have the same namespace but no kernels.
    return isinstance(op := in_torch(name), OpOverload) and is_dispatched(op)


class Permissions:
    def __init__(self, path: object, custom_ops: Collection[str]) -> None:
        """`custom_ops` are names such as `library::op`."""
        if isinstance(custom_ops, str) or not all(isinstance(each, str) for each in custom_ops):
            raise TypeError("custom_ops must be a list of names such as 'library::op'")
        self._path, self._custom_ops = path, custom_ops

    def require(self, names: Iterable[str]) -> None:
        for name in names:
            if is_custom(name):
                self._require_custom(name)
            elif not only_computes(name):
                raise SavedFileError(
                    f"{self._path} calls {name}, which this torch lacks or a file may not call"
                )

    def _require_custom(self, name: str) -> None:
        qualified = "::".join(name.split(".")[:2])
        if qualified not in self._custom_ops:
            raise SavedFileError(
                f"{self._path} calls the custom op {qualified}. If you trust it with the file's "
                f"arguments, import its library and pass custom_ops=[{qualified!r}]"
            )
        try:
            find_operator(name, may_write=True)
        except ValueError:
            raise SavedFileError(f"{self._path} calls {qualified}; import its library") from None
