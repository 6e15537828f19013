"""The bundled programs as one Python file that a Spark driver or a Databricks job runs."""

import base64

from clusterproof.bundle import bundle

_SCRIPT = '''\
"""clusterproof's programs and their Spark driver. Generated: changes here are overwritten."""

import base64
import os
import sys
import tempfile

BUNDLE = base64.b64decode("""
{encoded}
""")

with tempfile.TemporaryDirectory(prefix="clusterproof-") as folder:
    archive = os.path.join(folder, "programs.pyz")
    with open(archive, "wb") as file:
        file.write(BUNDLE)
    sys.path.insert(0, archive)
    try:
        from programs.spark import drive

        drive({arguments}, BUNDLE)
    finally:
        sys.path.remove(archive)
'''


def job_script(arguments: list[str] | None = None) -> str:
    """With `arguments`, the script has those in place of its command line's."""
    encoded = base64.encodebytes(bundle("training")).decode().strip()
    return _SCRIPT.format(encoded=encoded, arguments=repr(arguments) if arguments else "sys.argv[1:]")


def job_parameters(data: str | None, checkpoint_dir: str | None, workers: int, gpus: int) -> list[str]:
    """The script's arguments for a training job. Without `data` it trains on the bundled digits.

    Options of the training program, such as `--steps N` or `--image-feature NAME`, may be appended.
    """
    words = ["train", f"--workers={max(workers, 1)}", f"--gpus={gpus}"]
    return words + [f"{flag}={path}" for flag, path in (("--data", data), ("--checkpoint-dir", checkpoint_dir)) if path]
