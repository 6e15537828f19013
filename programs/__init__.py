"""What runs on the cluster. A program measures and emits JSON records; it gives no advice.

Everything here runs on Python 3.8, uses relative imports, and imports nothing from the controller.
"""

from __future__ import annotations

import json
import os
import socket
from pathlib import Path
from typing import Any

MARKER = "@clusterproof "


def emit(kind: str, **fields: Any) -> None:
    """Report one measurement, to a file of this process's own where the target offers a folder, else to stdout."""
    host = os.environ.get("CLUSTERPROOF_HOST") or socket.gethostname()
    line = MARKER + json.dumps({"kind": kind, "host": host, "pid": os.getpid(), **fields})
    folder = os.environ.get("CLUSTERPROOF_RECORDS")
    if folder:
        with Path(folder, f"{os.getpid()}.records").open("a") as file:
            file.write(line + "\n")
    else:
        print(line, flush=True)
