"""Every method on a device: against its result on the CPU, and timed beside its peers there."""

import contextlib
import functools
import warnings

import attrs
import torch

from tests.benchmarks import timing
from tests.benchmarks.all import agreement, peers, workloads

HEADER = ["Method", "CPU, s", "Device, s", "Difference", "Bound"]
PEER = ["Peer", "Its time, s", "Ours for the same work, s", "Gain"]
SECONDS = 0.5  # A time is the median of up to five calls, or of as many as take this long.


def once(call):
    return timing.timed(call, 1, warm=False)


def warmed(call):
    """Give the seconds and the result of a call that has been made before."""
    first = once(call)[0]
    return timing.timed(call, min(int(SECONDS / (first + 1e-9)) + 1, 5), warm=False)


def seconds_of(peer):
    """Give a peer's seconds, and whether they are extrapolated from enough steps to hide set-up."""
    if peer.steps is None:
        return warmed(peer.run)[0], False
    once(functools.partial(peer.run, steps := 1))
    while (seconds := once(functools.partial(peer.run, steps))[0]) < 2 * SECONDS:
        if steps == peer.steps:
            break
        steps = min(3 * steps, peer.steps)
    return seconds * peer.steps / steps, steps < peer.steps


def race(peer, run, job, seconds):
    """Give a peer's cells. `run` does a job our way, and `seconds` is its time for this one."""
    if peer.run is None:
        return [peer.name]
    try:
        with warnings.catch_warnings(action="ignore"):
            theirs, extrapolated = seconds_of(peer)
    except ModuleNotFoundError:
        return [f"{peer.name} (not installed)"]
    if peer.settings:
        seconds = warmed(lambda: run(attrs.evolve(job, settings=job.settings | peer.settings)))[0]
    return [peer.name + " (extrapolated)" * extrapolated, theirs, seconds, theirs / seconds]


def lines(method, device, scale, there, failures):
    """Yield a method's line, and one more for each further peer. Errors go to `failures`."""
    job, name = workloads.job_of(method, scale), f"{method.verb} `{method.name}`"
    run = functools.partial(workloads.run, method.verb, method.name, device=device)
    cells, races = [name, "", "", "", ""], []
    try:
        with there():
            moved = attrs.evolve(job, model=job.model and job.model.to(device))
            seconds, result = warmed(lambda: run(moved))
            found = agreement.numbers(method.name, result, job)
        cpu, result = once(lambda: run(job, device="cpu"))
        difference = agreement.difference(agreement.numbers(method.name, result, job), found)
        cells = [name, cpu, seconds, difference, bound := agreement.bound(method)]
        if not difference <= bound:
            failures.append(AssertionError(f"{name} differs by {difference:.3g}."))
            cells[3] = f"**{difference:.3g}**"
        with there():
            for peer in peers.of(method, moved, device):
                races.append(race(peer, run, moved, seconds))
    except Exception as error:
        error.add_note(f"In {name}, or its peer.")
        failures.append(error)
        races.append([f"**Failed: {type(error).__name__}**"])
    for own in races:
        yield [*cells, *own, *[""] * (len(PEER) - len(own))]
        cells = [""] * len(HEADER)


def measure(methods, device, scale):
    """Print the table as it grows, go on past a failure, and fail at the end if there was one."""
    there, failures = contextlib.nullcontext, []
    if device == "pretend":
        from tests import second_device

        device, there = second_device.DEVICE, lambda: second_device.switched_on(own_draws=True)
    elif device == "cuda" and not torch.cuda.is_available():
        raise SystemExit("There is no CUDA here. Try --device=cpu or --device=pretend.")
    rows = (row for method in methods for row in lines(method, device, scale, there, failures))
    timing.table([*HEADER, *PEER], rows)
    if failures:
        raise ExceptionGroup(f"Failed on {device}", failures)
