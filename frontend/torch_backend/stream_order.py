"""Makes a replay wait for the other streams that may still use its capture's memory.

torch's allocator does that for memory that is freed. A capture's memory is never freed, so the
calls of `record_stream` on its results are watched here.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from weakref import WeakValueDictionary

import torch

from fuser.runtime.common import torch_private

_by_storage: WeakValueDictionary[int, StreamOrder] = WeakValueDictionary()


class StreamOrder:
    def __init__(self, device: torch.device, storages: Iterable[int]) -> None:
        """The caller keeps the `storages` alive for as long as this lives."""
        _watch()
        self._index, self._current_handle = device.index, torch_private.raw_stream_getter()
        self._stream = torch.accelerator.current_stream(self._index)
        self._handle = self._current_handle(self._index)
        self.others: set[torch.Stream] = set()
        _by_storage.update(dict.fromkeys(storages, self))

    def wait(self) -> None:
        if (handle := self._current_handle(self._index)) != self._handle:
            self.others.add(self._stream)
            self._stream, self._handle = torch.accelerator.current_stream(self._index), handle
        while self.others:
            self._stream.wait_stream(self.others.pop())


@cache
def _watch() -> torch.library.Library:
    def note(tensor: torch.Tensor, stream: torch.Stream) -> None:
        if tensor.layout is torch.strided:
            order = _by_storage.get(torch_private.storage_key(tensor))
            if order is not None:
                order.others.add(stream)

    return torch_private.watch_record_stream(note)
