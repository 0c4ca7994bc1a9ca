"""Timing short calls on a GPU."""

import statistics
import time

import torch


def seconds(run, repeats=10, rounds=5):
    """The median time of a call. The GPU is held up while calls are queued, so the host's time does not count."""
    run()
    if not torch.cuda.is_available():
        began = time.perf_counter()
        run()
        return time.perf_counter() - began
    times = []
    for _ in range(rounds):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(2 * 10**7)
        start.record()
        for _ in range(repeats):
            run()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1000 / repeats)
    return statistics.median(times)


def copy_bandwidth(device, elements):
    """Bytes read and written in a second."""
    source = torch.randn(elements, device=device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / seconds(lambda: target.copy_(source))


def backward_of(forward, inputs, grads):
    """A function that repeats the backward pass of one call of `forward`."""
    outputs = forward()
    return lambda: torch.autograd.grad(outputs, inputs, grads, retain_graph=True)
