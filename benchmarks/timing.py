"""Times work on the GPU, with the host out of the way."""

import statistics

import torch

BATCHES, CALLS = 7, 5
_CYCLES_PER_SECOND = 2e9


def device_seconds(call, calls=CALLS, host_seconds=0.0):
    """The median over the batches of the time for one call.

    The GPU first sleeps while the host queues the whole batch. That allows 0.4 ms for each call,
    and more if `host_seconds` says how long the host may need for one.
    """
    sleep_cycles = int(_CYCLES_PER_SECOND * calls * (4e-4 + 1.25 * host_seconds))
    call()
    times = []
    for _ in range(BATCHES):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(sleep_cycles)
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
