"""Stores fragments by way of shared memory, from where they leave as whole rows."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.dialects import vector
from xdsl.dialects.builtin import VectorType

from fuser.dialects import cuda, ptx, tile
from fuser.dialects.common.expr import Expr, equal, less, total
from fuser.dialects.common.integers import ceil_div
from fuser.dialects.sched.device import WARP
from fuser.lowering.emit.emitter import INDEX
from fuser.lowering.tiles.editor import Editor
from fuser.lowering.tiles.fragments import Fragment
from fuser.lowering.tiles.rings import SharedBytes, element_of

_SLOT_BYTES = tile.FRAGMENT_ROWS * ptx.ROW_BYTES


class Staging:
    """Each warp has its own slots, so none waits for another."""

    def __init__(self, out: Editor, stores: list[tile.StoreOp]) -> None:
        self._out = out
        self._depth = max((op.depth.data for op in stores), default=0)
        self._has_tma = any(not ptx.map_of(op.map).vector for op in stores)
        if stores:
            size = self._depth * max(op.warps.data for op in stores) * _SLOT_BYTES
            self._memory = SharedBytes(out, size, [element_of(op.map) for op in stores], "staging")
            self._warp = out.index(out.warp())
            self._stored = out.local_array(INDEX, 1, "stored")
            out.store(out.index(0), self._stored, 0)

    def store(self, op: tile.StoreOp) -> None:
        """A row of a box has at most 128 bytes, so 64 columns of 32 bits leave as two boxes."""
        out, array, described = self._out, self._memory.of_map(op.map), ptx.map_of(op.map)
        (width, height, *_), (column, *others) = described.box.data, map(out.named, op.coordinates)
        is_turned, columns = bool(op.transposed), height if op.transposed else width
        for first in range(0, op.columns, columns):
            stored = out.named(out.load(self._stored, 0))
            slot = out.named(self._warp) * self._depth + stored % self._depth
            start = slot * (_SLOT_BYTES // ptx.itemsize_of(array))
            is_first_lane = out.test([equal(out.lane(), 0)])
            if self._has_tma:
                with out.when(is_first_lane):
                    out.write(ptx.TmaStoreWaitOp, pending=self._depth - 1)
            out.write(ptx.WarpSyncOp)
            fragment = Fragment(op.fragment, first // 2, columns, array, start, width, is_turned)
            fragment.move(out, is_store=True)
            if described.vector:
                self._copy_rows(fragment, described, [column + first, *others])
                continue
            out.write(ptx.ProxyFenceOp)
            out.write(ptx.WarpSyncOp)
            with out.when(is_first_lane):
                out.write(ptx.TmaStoreOp, op.map, array, start, column + first, *others)
            out.store(out.index((stored + 1) % self._depth), self._stored, 0)

    def drain(self) -> None:
        """Shared memory ends with its block, so the stores must have read it by then."""
        if self._has_tma:
            self._out.write(ptx.TmaStoreWaitOp, pending=0)

    def _copy_rows(
        self, fragment: Fragment, described: ptx.TensorMapOp, at: Sequence[Expr]
    ) -> None:
        """Does what TMA would, with neighbouring lanes on neighbouring vectors of a row."""
        assert described.vector is not None
        out, (width, rows, *_), count = self._out, described.box.data, described.vector.data
        offset, *layout = map(out.named, described.layout)
        (columns, height, *_), strides = layout[: described.rank], layout[described.rank :]
        (left, top, *_), per_row, lane = at, width // count, out.lane()
        origin = offset + left + total(index * stride for index, stride in zip(at[1:], strides))
        type_ = VectorType(cuda.element_type(fragment.shared), [count])
        out.write(ptx.WarpSyncOp)
        with out.counted(ceil_div(rows * per_row, WARP), "share") as share:
            row, column = (share * WARP + lane) // per_row, (share * WARP + lane) % per_row * count
            with out.when(
                out.test([less(row, rows), less(top + row, height), less(left + column, columns)])
            ):
                source, target = (
                    fragment.offset(out, row, column),
                    origin + row * strides[0] + column,
                )
                if count == 1:
                    return out.store(out.load(fragment.shared, source), described.memory, target)
                value = out.op(vector.LoadOp, (fragment.shared, out.index(source)), type_)
                out.op(vector.StoreOp, (value, described.memory, out.index(target)))
