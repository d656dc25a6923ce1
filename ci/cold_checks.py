"""Times a default check of each TARGET, one after another, with empty compiler caches.

python ci/cold_checks.py TARGET... [--limit SECONDS]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CACHES = ("TRITON_CACHE_DIR", "TILELANG_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="+", metavar="TARGET")
    parser.add_argument("--limit", default="600", help="seconds after which a check is interrupted")
    arguments = parser.parse_args()
    for target in arguments.targets:
        located = str(Path(target).absolute()) if ".py" in target else target
        command = ["timeout", arguments.limit, sys.executable, "-m", "kernvet.verify", "check", located, "-v"]
        with tempfile.TemporaryDirectory() as folder:  # it also keeps saved failures from running first
            start = time.monotonic()
            subprocess.run(command, cwd=folder, env=os.environ | {name: f"{folder}/{name}" for name in CACHES})
            print(f"{target}: {time.monotonic() - start:.0f} s from start to exit\n", flush=True)


if __name__ == "__main__":
    main()
