"""The operators on streams and events. Dynamo names each of those by a number."""

from __future__ import annotations

import torch

from fuser.runtime.common.torch_private import object_by_index


def enter_stream(stream: int) -> torch.Stream:
    """Gives the stream that was current."""
    entered = object_by_index(stream)
    previous = torch.accelerator.current_stream(entered.device)
    torch.accelerator.set_stream(entered)
    return previous


# torch 2.11 calls the stream's methods instead, which silently ignore a `torch.cuda.Event`.
def wait_event(event: int, stream: int) -> None:
    object_by_index(event).wait(_cuda_stream(stream))


def record_event(event: int, stream: int) -> None:
    object_by_index(event).record(_cuda_stream(stream))


def _cuda_stream(index: int) -> torch.Stream:
    stream: torch.Stream = object_by_index(index)
    if stream.device.type != "cuda":
        return stream
    return torch.cuda.Stream(  # type: ignore[no-untyped-call]
        stream_id=stream.stream_id, device_index=stream.device_index, device_type=stream.device_type
    )
