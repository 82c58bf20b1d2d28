"""Calls at any depth reuse the memory of their frames."""

import resource

from fuser.runtime.common.stack import with_room_for_frames

CALLS, DEPTHS = 50, 600


def loop_at(depth):
    if depth:
        return loop_at(depth - 1)
    for _ in range(CALLS):
        (lambda: None)()


def test_no_depth_takes_a_page_for_each_call():
    @with_room_for_frames
    def page_faults(depth):
        loop_at(depth)  # touches its pages for the first time
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        loop_at(depth)
        return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before

    assert max(map(page_faults, range(DEPTHS))) < CALLS / 2
