"""Make a virtual environment, also on Debian and Ubuntu, whose Python cannot until python3-venv is installed."""

import os
import shutil
import subprocess
import sys
import venv
from importlib.util import find_spec


def main(folder: str) -> None:
    if find_spec("ensurepip") is None:
        package = f"python{sys.version_info.major}.{sys.version_info.minor}-venv"
        if os.geteuid() != 0 or not shutil.which("apt-get"):
            sys.exit(f"This Python cannot make virtual environments. Run: sudo apt-get install {package}")
        print(f"Installing with apt: {package}", flush=True)
        subprocess.run(["apt-get", "-qq", "update"], timeout=600)
        subprocess.run(["apt-get", "-qq", "install", package], check=True, timeout=600)
    venv.create(folder, symlinks=True, with_pip=True)


if __name__ == "__main__":
    main(sys.argv[1])
