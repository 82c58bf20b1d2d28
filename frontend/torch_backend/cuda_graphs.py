"""Captures a compiled graph as a CUDA graph, and replays it.

A replay overwrites the results of the one before. So a capture is used again only once nothing
refers to those results, and until then another capture takes its place.
"""

from __future__ import annotations

import operator
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any
from weakref import WeakSet

import torch
from torch import fx

from fuser.dialects.common.integers import span
from fuser.frontend.torch_backend.graphs.nodes import (
    is_dense,
    is_static,
    mutated_by,
    op_name,
    storages_of,
    tensors_of,
    value_of,
)
from fuser.frontend.torch_backend.runner import Boxed
from fuser.frontend.torch_backend.stream_order import StreamOrder
from fuser.runtime.common.torch_private import (
    HigherOrderOperator,
    OpOverload,
    clear_cublas_workspaces,
    copy_each,
    reinterpret,
    storage_key,
    storage_use_count,
)
from fuser.runtime.launch.gpu import restart_broken_capture

MAX_CAPTURES = 8
"""For one set of sizes."""
MAX_SIZES = 16
_WAITED = "called a synchronizing CUDA operation"
# A capture takes over the random generator, and a warm-up the handling of warnings. Both belong to
# the whole process, so no other thread may capture, warm up or replay meanwhile.
_lock = threading.RLock()


class _CaptureFailed(RuntimeError):
    pass


def with_cuda_graphs(run: Boxed, graph: fx.Graph, is_backward: bool) -> Boxed:
    devices = {tensor.device for node in graph.nodes for tensor in tensors_of(node)}
    if not any(device.type == "cuda" for device in devices):
        return run
    if len(devices) > 1:
        return _refused(run, f"it has tensors on {' and '.join(sorted(map(str, devices)))}")
    if node := next(filter(_cannot_be_captured, graph.nodes), None):
        return _refused(run, f"{op_name(node)} cannot be captured")
    return Replayer(run, graph, is_backward, devices.pop())


def _refused(run: Boxed, reason: str) -> Boxed:
    warnings.warn(f"fuser runs a graph without CUDA graphs: {reason}", RuntimeWarning, stacklevel=1)
    return run


def _cannot_be_captured(node: fx.Node) -> bool:
    target = node.target
    if isinstance(target, OpOverload):
        return "c10d" in target.namespace or torch.Tag.data_dependent_output in target.tags
    if isinstance(target, HigherOrderOperator):
        return not target.__name__.startswith(("auto_functionalized", "triton_kernel_wrapper"))
    return target is operator.call or not all(map(is_dense, tensors_of(node)))


@dataclass
class _Family:
    """The captures for one set of sizes."""

    addresses: list[int | None]
    """Those of the first call's inputs."""
    copied: frozenset[int] = frozenset()
    """The inputs that have been seen at several addresses."""
    captures: list[_Capture] = field(default_factory=list)
    warm_threads: WeakSet[threading.Thread] = field(default_factory=WeakSet)
    """Those that can capture. cuBLAS and cuDNN set themselves up anew for each thread."""


class Replayer:
    def __init__(
        self, run: Boxed, graph: fx.Graph, is_backward: bool, device: torch.device
    ) -> None:
        self._run, self._device = run, device
        inputs = [node for node in graph.nodes if node.op == "placeholder"]
        self._dynamic = [p for p, node in enumerate(inputs) if not is_static(value_of(node))]
        written = {key for node in graph.nodes for t in mutated_by(node) for key in storages_of(t)}
        # What backward reads lies in one of forward's few captures, and is too much to copy.
        self._never_copied = {
            position
            for position, node in enumerate(inputs)
            if not written.isdisjoint(storages_of(node))
            or (is_backward and not node.name.startswith("tangents"))
        }
        self._families: dict[Hashable, _Family] = {}
        self._is_refused = False

    def __call__(self, args: list[Any]) -> Sequence[Any]:
        if self._is_refused or torch.cuda.is_current_stream_capturing():
            return self._run(args)
        sizes = tuple(_layout(args[position]) for position in self._dynamic)
        addresses = [a.data_ptr() if isinstance(a, torch.Tensor) else None for a in args]
        with _lock:
            if sizes not in self._families and len(self._families) < MAX_SIZES:
                self._families[sizes] = _Family(addresses)
            if (family := self._families.get(sizes)) and not self._is_refused:
                if capture := self._capture_for(family, args, addresses):
                    return capture.replay(args)
                if threading.current_thread() not in family.warm_threads:
                    return self._warm_up(family, args)
        return self._run(args)

    def _warm_up(self, family: _Family, args: list[Any]) -> Sequence[Any]:
        """Compiling and cuDNN's trials cannot be captured, and neither can a wait for the GPU."""
        results, has_waited = _watch_for_waits(lambda: self._run(args))
        family.warm_threads.add(threading.current_thread())
        if has_waited:
            self._refuse("one of its ops waits for the GPU")
        return results

    def _refuse(self, reason: str) -> None:
        self._is_refused = True
        _refused(self._run, reason)

    def _capture_for(
        self, family: _Family, args: list[Any], addresses: list[int | None]
    ) -> _Capture | None:
        for position in family.copied:
            addresses[position] = family.addresses[position]
        for capture in family.captures:
            if capture.addresses == addresses and capture.is_free:
                return capture
        pairs = enumerate(zip(addresses, family.addresses))
        if moved := {position for position, (a, b) in pairs if a != b} - self._never_copied:
            family.copied |= moved
            family.captures.clear()
            return self._capture_for(family, args, addresses)
        is_warm = threading.current_thread() in family.warm_threads
        if not is_warm or len(family.captures) == MAX_CAPTURES:
            return None
        try:
            capture = _Capture(self._run, args, addresses, family.copied, self._device)
        except _CaptureFailed as error:
            self._refuse(f"its capture failed, as when an op waits for the GPU: {error}")
            return None
        family.captures.append(capture)
        return capture


class _Capture:
    """It reads most inputs where they are, and holds no reference to those."""

    def __init__(
        self,
        run: Boxed,
        args: Sequence[Any],
        addresses: list[int | None],
        copied: frozenset[int],
        device: torch.device,
    ) -> None:
        self.addresses = addresses
        inputs, self._buffers = list(args), dict[int, torch.Tensor]()
        for position in copied:
            like = args[position]
            buffer = self._buffers[position] = torch.empty_like(_without_overlap(like))
            inputs[position] = reinterpret(buffer, like.shape, like.stride(), 0)
        self._replay, results = _record(run, inputs, device)
        theirs = {
            storage_key(arg): position
            for position, arg in enumerate(args)
            if isinstance(arg, torch.Tensor) and position not in copied
        }
        self._results = [_remaker(result, args, theirs) for result in results]
        self._storages = {storage_key(r) for r in results if isinstance(r, torch.Tensor)} - {
            *theirs
        }
        has_streams = any(isinstance(x, torch.Tensor) and x.is_cuda for x in (*args, *results))
        self._order = StreamOrder(device, self._storages) if has_streams else None
        del results
        self._own_references = self._references()

    @property
    def is_free(self) -> bool:
        return self._references() <= self._own_references

    def replay(self, args: list[Any]) -> list[Any]:
        if self._order:
            self._order.wait()
        if self._buffers:
            values = [_without_overlap(args[position]) for position in self._buffers]
            copy_each(list(self._buffers.values()), values)
        self._replay()
        results = [remake(args) for remake in self._results]
        args.clear()
        return results

    def _references(self) -> int:
        return sum(map(storage_use_count, self._storages))


def _remaker(
    result: Any, args: Sequence[Any], theirs: dict[int, int]
) -> Callable[[Sequence[Any]], Any]:
    """Gives a replay's result as a tensor of its own, whose life shows in its storage's count."""
    if not isinstance(result, torch.Tensor):
        return lambda args: result
    if (position := theirs.get(storage_key(result))) is None:
        return lambda args: result.detach()
    if result is args[position]:
        return lambda args: args[position]
    sizes, strides = result.shape, result.stride()
    shift = result.storage_offset() - args[position].storage_offset()
    return lambda args: reinterpret(args[position], sizes, strides, shift)


def _without_overlap(tensor: torch.Tensor) -> torch.Tensor:
    """All of the memory from the first element to the last, unless the tensor is just that."""
    if tensor.is_contiguous():
        return tensor
    return tensor.as_strided((span(tensor.shape, tensor.stride()),), (1,))


def _layout(value: Any) -> Hashable:
    return (value.shape, value.stride()) if isinstance(value, torch.Tensor) else value


def _record(
    run: Boxed, inputs: list[Any], device: torch.device
) -> tuple[Callable[[], None], Sequence[Any]]:
    """Raises `_CaptureFailed` if an op cannot be captured, and leaves torch as it was."""
    graph, stream = torch.cuda.CUDAGraph(), _stream(device)
    capturing = torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local")
    with torch.cuda.device(device), _own_cublas_workspaces(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The CUDA Graph is empty")
        with capturing:
            try:
                results, reason = run(inputs), None
            except Exception as error:  # The uncaptured run repeats any that is the graph's own.
                results, reason = (), str(error).partition("\n")[0] or repr(error)
            finally:
                is_broken = restart_broken_capture(stream.cuda_stream)
        if is_broken:
            with suppress(RuntimeError):  # CUDA may hold the error for the next launch.
                torch.ones(1, device=device)
    if reason or is_broken:
        raise _CaptureFailed(reason or "an op invalidated it")
    return graph.replay, results


@contextmanager
def _own_cublas_workspaces() -> Iterator[None]:
    """A workspace that two captures shared would be freed with the first of them."""
    clear_cublas_workspaces()
    try:
        yield
    finally:
        clear_cublas_workspaces()


@cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


def _watch_for_waits(call: Callable[[], Sequence[Any]]) -> tuple[Sequence[Any], bool]:
    """The call's results, and whether it made the host wait for the GPU."""
    previous = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            results = _with_python_warnings(call)
        finally:
            torch.cuda.set_sync_debug_mode(previous)
    for each in caught:
        if not str(each.message).startswith((_WAITED, "Synchronization debug mode")):
            warnings.warn_explicit(each.message, each.category, each.filename, each.lineno)
    return results, any(str(each.message).startswith(_WAITED) for each in caught)


def _with_python_warnings(call: Callable[[], Sequence[Any]]) -> Sequence[Any]:
    """A warning from C++ reaches Python only as one of torch's bindings returns, and those of
    `torch.ops` take no part in that. `apply_` does, and it calls back."""
    results: list[Sequence[Any]] = []

    def once(number: float) -> float:
        results.append(call())
        return number

    torch.zeros(1, device="cpu").apply_(once)
    return results[0]
