"""Times `kernvet --help`, and what an installed kernvet adds to a pytest run that does not use it."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RUNS = 21
HELP_TARGET_MS, PLUGIN_TARGET_MS = 500, 50


def milliseconds(folder: str, *arguments: str, **variables: str) -> float:
    start = time.perf_counter()
    command = [sys.executable, *arguments]
    subprocess.run(command, cwd=folder, env=os.environ | variables, check=True, stdout=subprocess.DEVNULL)
    return 1000 * (time.perf_counter() - start)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_other.py").write_text("".join(f"def test_{n}(): pass\n" for n in range(100)))

        def pytest(*plugins: str) -> float:
            # Other plugins stay out: their time would drown the difference.
            return milliseconds(folder, "-m", "pytest", "-q", *plugins, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")

        helps = [milliseconds(folder, "-m", "kernvet.verify", "--help") for _ in range(RUNS)]
        extras = [pytest("-p", "kernvet.verify.plugin") - pytest() for _ in range(RUNS)]
    results = [
        ("kernvet --help", statistics.median(helps), HELP_TARGET_MS),
        ("the plugin, in a run of 100 other tests", statistics.median(extras), PLUGIN_TARGET_MS),
    ]
    for title, median, target in results:
        print(f"{title}: {median:.0f} ms (median of {RUNS}; the target is under {target})")
    sys.exit(any(median >= target for _, median, target in results))


if __name__ == "__main__":
    main()
