"""Every method on a second device, against its result on the CPU."""

import numpy as np
import torch

import glasswork as gw
from tests.benchmarks import timing
from tests.benchmarks.all import workloads


def numbers(result):
    """Give the real numbers of a result's table, or of a model's report."""
    table = (result.report if isinstance(result, gw.Model) else result).to_frame()
    return table.select_dtypes("floating").to_numpy(float, na_value=np.nan)


def difference(ours, theirs):
    """Give the root-mean-square difference as a share of the CPU's root mean square."""
    if ours.shape != theirs.shape:
        return f"shapes {ours.shape} and {theirs.shape}"
    finite = np.isfinite(ours) & np.isfinite(theirs)
    return float(np.linalg.norm((ours - theirs)[finite]) / (np.linalg.norm(ours[finite]) or 1))


def line(method, device, scale):
    job = workloads.job_of(method, scale)
    (cpu, ours), (other, theirs) = (
        timing.timed(lambda where=where: workloads.run(method.verb, method.name, job, where), 1)
        for where in ("cpu", device)
    )
    return [
        f"{method.verb} `{method.name}`",
        cpu,
        other,
        difference(numbers(ours), numbers(theirs)),
    ]


def measure(methods):
    """Print the table, go on past a method that fails, and fail at the end if any did."""
    if not torch.cuda.is_available():
        raise SystemExit("This needs CUDA.")
    failed = {}

    def lines():
        for method in methods:
            try:
                yield line(method, "cuda", 10)
            except Exception as error:
                failed[method.name] = error

    timing.table(["Method", "CPU, s", "GPU, s", "Difference"], lines())
    if failed:
        raise ExceptionGroup(f"Failed on the GPU: {', '.join(failed)}", list(failed.values()))
