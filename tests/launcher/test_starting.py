"""How a command sets the interpreter up. That lasts for good, so it is tried in another process."""

import subprocess
import sys

# Each burst is like a queue that fills and drains: 50,000 objects that live through several young collections.
BURSTS = """
import gc
from oneread.launcher.starting import settle_interpreter

settle_interpreter()
gc.collect()
before = gc.get_stats()[2]["collections"]
for _ in range(10):
    queue = [[] for _ in range(50_000)]
    del queue
print(gc.get_stats()[2]["collections"] - before)
"""


def test_bursts_of_requests_start_no_full_garbage_collection():
    run = subprocess.run([sys.executable, "-P", "-c", BURSTS], capture_output=True, text=True, check=True)
    assert run.stdout == "0\n"
