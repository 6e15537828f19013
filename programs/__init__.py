"""What runs on the cluster. A program measures and emits records; it gives no advice.

Everything here runs on Python 3.8, uses relative imports, and imports nothing from the controller.
"""

from pathlib import Path

# The short name is for the bundle alone. In a checkout it would load a second copy of every module.
if __name__ == "programs" and Path(__file__).is_file():
    raise ImportError("import this as clusterproof.programs")
