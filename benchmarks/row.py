import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

BIN = Path(sys.executable).parent
HERE = Path(__file__).parent


@dataclass(frozen=True)
class Row:
    name: str
    unit: str
    ours: Callable[[], float]
    baseline: Callable[[], float]
    target: tuple[float, float]  # the ratio's bounds
    runs: int = 5
    warm_up: bool = True


def output(*command: str | Path, env: dict[str, str] | None = None, cwd: Path | None = None) -> str:
    result = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, env=env, cwd=cwd, timeout=3600
    )
    if result.returncode:
        sys.exit(f"{command} failed:\n{result.stdout[-2000:]}{result.stderr[-2000:]}")
    return result.stdout


def seconds(*command: str | Path, cwd: Path | None = None) -> float:
    start = time.perf_counter()
    output(*command, cwd=cwd)
    return time.perf_counter() - start
