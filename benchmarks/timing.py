"""Times work on the GPU, with the host out of the way."""

import statistics

import torch

BATCHES, CALLS = 7, 5
_SLEEP_CYCLES = 4_000_000  # about 2 ms, in which the host queues a whole batch


def device_seconds(call, calls=CALLS):
    """The median over the batches of the time for one call."""
    call()
    times = []
    for _ in range(BATCHES):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(_SLEEP_CYCLES * calls // CALLS)
        start.record()
        for _ in range(calls):
            call()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / calls / 1e3)
    return statistics.median(times)


def copy_rate():
    """Bytes read and written in a second, by a copy of 1 GiB."""
    source = torch.randn(1 << 28, device="cuda")
    target = torch.empty_like(source)
    return 2 * source.nbytes / device_seconds(lambda: target.copy_(source))
