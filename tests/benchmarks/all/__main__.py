"""Every method: python -m tests.benchmarks.all [gpu] [plugin or method ...].

Without `gpu`, it rewrites the table of all methods on the benchmarks page. With it, each method
runs on a device, against its result on the CPU and beside its peers.
"""

import argparse

import glasswork as gw
from tests.benchmarks import timing
from tests.benchmarks.all import devices, sizes

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--device", default="cuda", help="for gpu: cuda, cpu or pretend")
    parser.add_argument("--scale", type=int, default=10, help="for gpu: multiplies the rows")
    given = parser.parse_intermixed_args()
    names = set(given.names) - {"gpu"}
    chosen = [m for m in gw.methods() if not names or names & {m.name, m.plugin}]
    if unknown := names - {name for m in chosen for name in (m.name, m.plugin)}:
        parser.error(f"No method or plugin {', '.join(unknown)}.")
    print(timing.machine(), "\n", flush=True)
    if "gpu" in given.names:
        devices.measure(chosen, given.device, given.scale)
    else:
        sizes.measure(chosen)
