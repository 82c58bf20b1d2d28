"""Scaled dot-product attention, as calls to torch."""

from __future__ import annotations

from fuser.dialects.common.dtypes import DType
from fuser.dialects.common.expr import Expr, as_expr
from fuser.dialects.common.tensor import Tensor
from fuser.frontend.graph.handles import Operand, Val, type_of
from fuser.frontend.ops.library import LibraryOps
from fuser.frontend.scheduling.handles import TensorView
from fuser.runtime.common.facade import state_of

_SEED, _OFFSET = Tensor(DType.u64, (as_expr(2),)), Tensor(DType.u64)


class AttentionOps(LibraryOps):
    def sdpfa_fwd(
        self,
        query: TensorView,
        key: TensorView,
        value: TensorView,
        bias: TensorView | None = None,
        mask: TensorView | None = None,
        dropout_p: Operand | None = None,
        is_causal: Operand | None = None,
        scale: Operand | None = None,
    ) -> tuple[TensorView, ...]:
        """Returns `(output, logsumexp, philox_seed, philox_offset)`."""
        graph, op = self._graph, "sdpfa_fwd"
        output, rows = self._attention_types(op, query, key, value)
        options = self._attention_options(op, dropout_p, is_causal, scale)
        scores: list[Expr] = [*rows.shape, type_of(key).shape[-2]]
        for name, extra in (("bias", bias), ("mask", mask)):
            if extra is None:
                continue
            type_ = graph.operand_type(extra, op)
            if not (type_.dtype is DType.i1 if name == "mask" else type_.dtype.is_float):
                raise RuntimeError(f"{op}: the {name} cannot be {extra.dtype()!r}")
            self._require_stretch(type_.shape, scores, op, f"the {name} and the scores")
            if (dropout := options["dropout_p"]) is not None and state_of(dropout).number:
                raise RuntimeError(f"{op}: a {name} needs a dropout_p of 0")
        results = [output, rows, _SEED, _OFFSET]
        # `draw` keeps equal calls apart, since each has its own dropout.
        draw = None if options["dropout_p"] is None else graph.version
        operands = [query, key, value]
        return tuple(self._call(op, operands, results, bias=bias, mask=mask, draw=draw, **options))

    def sdpfa_bwd(
        self,
        grad_output: TensorView,
        query: TensorView,
        key: TensorView,
        value: TensorView,
        output: TensorView,
        logsumexp: TensorView,
        dropout_p: Operand | None,
        is_causal: Operand | None,
        philox_seed: TensorView,
        philox_offset: TensorView,
        scale: Operand | None,
    ) -> tuple[TensorView, ...]:
        """Returns the gradients of query, key and value."""
        op = "sdpfa_bwd"
        result, rows = self._attention_types(op, query, key, value)
        for name, given, wanted in (
            ("grad_output", grad_output, result),
            ("output", output, result),
            ("logsumexp", logsumexp, rows),
        ):
            type_ = self._graph.operand_type(given, op)
            if (type_.dtype, type_.rank) != (wanted.dtype, wanted.rank):
                raise RuntimeError(f"{op}: expected {name} to be {wanted}, got {type_.logical()}")
            self._require_equal(type_.shape, wanted.shape, op, f"{name} and the query")
        state = [self._graph.tensor_operand(each, op) for each in (philox_seed, philox_offset)]
        operands = [grad_output, query, key, value, output, logsumexp, *state]
        gradients = [Tensor(result.dtype, type_of(each).shape) for each in (query, key, value)]
        options = self._attention_options(op, dropout_p, is_causal, scale)
        return tuple(self._call(op, operands, gradients, **options))

    def _attention_types(self, op: str, *operands: TensorView) -> tuple[Tensor, Tensor]:
        """The types of the output and of its logsumexp."""
        q, k, v = self._factors(op, *operands)
        if not (q.rank == k.rank == v.rank >= 4 and q.dtype.is_float):
            raise RuntimeError(
                f"{op}: query, key and value must be floats of one rank, at least 4; "
                f"got {', '.join(map(str, operands))}"
            )
        self._require_equal((*q.shape[:-2], k.shape[-2], q.shape[-1]), k.shape, op, "query and key")
        self._require_equal(k.shape[:-1], v.shape[:-1], op, "key and value")
        return Tensor(q.dtype, (*q.shape[:-1], v.shape[-1])), Tensor(DType.f32, q.shape[:-1])

    def _attention_options(self, op: str, *options: Operand | None) -> dict[str, Val | None]:
        named = zip(("dropout_p", "is_causal", "scale"), options)
        return {name: None if each is None else self._single(each, op) for name, each in named}
