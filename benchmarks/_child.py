"""What runs in a measured process. It imports little, so that start-up is the tool's own."""

import importlib
import json
import pkgutil
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

MAXRSS_UNIT = 1 if sys.platform == "darwin" else 1024


def call(request: dict[str, Any]) -> dict[str, Any]:
    """Time the imports, then the function."""
    start = time.perf_counter()
    for module in request["imports"]:
        importlib.import_module(module)
    function = pkgutil.resolve_name(request["function"])
    ready = time.perf_counter()
    # An unhandled alarm ends the process, even in the middle of a BLAS call.
    signal.setitimer(signal.ITIMER_REAL, request["limit"])
    value = function(*request["arguments"])
    signal.setitimer(signal.ITIMER_REAL, 0)
    return {"startup": ready - start, "seconds": time.perf_counter() - ready, "value": value}


def watch(request: dict[str, Any]) -> dict[str, Any]:
    """Run a command and take its peak memory.

    A process inherits ``ru_maxrss`` from its parent over fork and exec. Starting it from this
    small process keeps the benchmark's own peak out of the figure.
    """
    start = time.perf_counter()
    done = subprocess.run(request["command"], capture_output=True, text=True)
    return {
        "seconds": time.perf_counter() - start,
        "peak": resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * MAXRSS_UNIT,
        "status": done.returncode,
        "stdout": done.stdout,
        "stderr": done.stderr,
    }


if __name__ == "__main__":
    action, request_text, reply_path = sys.argv[1:]
    reply = {"call": call, "watch": watch}[action](json.loads(request_text))
    Path(reply_path).write_text(json.dumps(reply))
