"""conda-forge's PyTorch for CPUs, as an environment and as a wheel, and faults for it."""

import base64
import hashlib
import re
import sys
import zipfile
from pathlib import Path

from tests.labs import cached, from_conda, run
from tests.support import metrics, named

VERSION = "2.10.0"
# Run first in a worker, this spoils one element of each gradient that it receives.
WRONG_GRADIENT = """
import torch
def wrong(tensor, right=torch.distributed.all_reduce):
    right(tensor)
    if tensor.dtype == torch.float32 and len(tensor) > 1000:
        tensor[7] += 1
torch.distributed.all_reduce = wrong
"""


def environment():
    """It has neither TensorFlow nor MPI."""
    return from_conda("pytorch", "python=3.11", f"pytorch-cpu={VERSION}", "libblas=*=*openblas", "numpy", "pillow")


def python():
    return environment() / "bin/python"


def wheelhouse():
    """What `clusterproof wheelhouse --torch` makes from an index that has the wheel."""

    def build(folder):
        index = folder / "index/torch"
        index.mkdir(parents=True)
        name = _pack(index).name
        (index / "index.html").write_text(f'<a href="{name}">{name}</a>')
        flags = ["--python=3.11", "--torch", "--no-tensorflow", f"--extra-index-url={index.parent.as_uri()}"]
        run(sys.executable, "-m", "clusterproof", "wheelhouse", folder / "wheels", *flags)
        (index / name).unlink()

    pins = (Path(__file__).parents[2] / "roles/mpi_runtime/files").glob("*constraints.txt")
    return cached("pytorch-wheelhouse", [VERSION, *sorted(map(Path.read_text, pins))], build) / "wheels"


def _pack(folder):
    """PyTorch's own index is out of the labs' reach. Its libraries go to the environment's lib, as under conda."""
    site, name = environment() / "lib/python3.11/site-packages", f"torch-{VERSION}+cpu"
    own = [path for package in ("torch", "torchgen", "functorch") for path in (site / package).rglob("*")]
    files = {str(path.relative_to(site)): path for path in own if path.is_file() and not path.is_symlink()}
    files = {name: path for name, path in files.items() if "__pycache__" not in name and "/include/" not in name}
    linked = re.findall(r"=> (\S+)", run("ldd", *(site / "torch").glob("_C.*.so")))
    files |= {f"{name}.data/data/lib/{Path(one).name}": Path(one) for one in linked if str(environment()) in one}
    # ldd names only one of the links that lead to OpenBLAS, and to OpenMP.
    files |= {
        f"{name}.data/data/lib/{one}": environment() / "lib" / one
        for one in ("libblas.so.3", "libcblas.so.3", "libgomp.so.1")
    }
    files["torch/lib/libtorch_global_deps.so"] = environment() / "lib/libtorch_global_deps.so"
    files["torch/bin/torch_shm_manager"] = environment() / "bin/torch_shm_manager"
    info, tag = f"{name}.dist-info", f"cp311-cp311-manylinux_2_28_{run('uname', '-m').strip()}"
    metadata = (site / f"torch-{VERSION}.dist-info/METADATA").read_text()
    texts = {
        # conda's build needs a newer libstdc++ than the system's, which NumPy would load first.
        "torch.pth": "import ctypes, sys; ctypes.CDLL(sys.prefix + '/lib/libstdc++.so.6')\n",
        f"{info}/METADATA": metadata.replace(f"Version: {VERSION}\n", f"Version: {VERSION}+cpu\n"),
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: {tag}\n",
    }
    with zipfile.ZipFile(path := folder / f"{name}-{tag}.whl", "w") as wheel:
        for member, source in files.items():
            wheel.write(source, member)
        for member, text in texts.items():
            wheel.writestr(member, text)
        lines = [f"{one.filename},sha256={_digest(wheel.read(one))},{one.file_size}\n" for one in wheel.infolist()]
        wheel.writestr(f"{info}/RECORD", "".join(lines) + f"{info}/RECORD,,\n")
    return path


def _digest(content):
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip("=")


def assert_proven(report, collectives, hosts):
    assert (report["verdict"], named(report, "fail")) == ("pass", [])
    trained, exchanged = metrics(report, "training"), metrics(report, collectives)
    assert (trained["frameworks"], sorted(trained["hosts"])) == (["torch"], hosts)
    exchanged = exchanged.get("torch", exchanged)
    assert (exchanged["through"], sorted(exchanged["hosts"]), len(exchanged["timings"])) == ("torch", hosts, 20)


def assert_weights_differ(report, hosts):
    assert named(report, "fail") == [("unknown", hosts)]
    assert "different sets of weights" in report["findings"][0]["found"]
