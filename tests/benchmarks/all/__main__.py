"""Every method: python -m tests.benchmarks.all [gpu] [plugin or method ...].

Without `gpu`, it rewrites the table of all methods on the benchmarks page.
"""

import sys

import glasswork as gw
from tests.benchmarks import timing
from tests.benchmarks.all import devices, sizes

if __name__ == "__main__":
    names = set(sys.argv[1:]) - {"gpu"}
    chosen = [m for m in gw.methods() if not names or names & {m.name, m.plugin}]
    if unknown := names - {name for m in chosen for name in (m.name, m.plugin)}:
        sys.exit(f"No method or plugin {', '.join(unknown)}.")
    print(timing.machine(), "\n")
    (devices if "gpu" in sys.argv else sizes).measure(chosen)
