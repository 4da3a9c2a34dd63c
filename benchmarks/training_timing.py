"""What the training benchmarks share."""

from collections.abc import Callable

import torch


def milliseconds(work: Callable[[], object], repeats: int = 10) -> float:
    """The mean time of `work` as a training loop runs it: no CUDA graph, so Python's time counts where it shows."""
    for _ in range(3):
        work()
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    for _ in range(repeats):
        work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / repeats


def print_profile(work: Callable[[], object], lines: int = 8) -> None:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
        torch.cuda.synchronize()
    for event in sorted(profile.key_averages(), key=lambda event: -event.self_device_time_total)[:lines]:
        print(f"  {event.self_device_time_total / 1e3:6.2f} ms {event.count:2} x {event.key[:40]}", flush=True)
