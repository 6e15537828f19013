"""The programs that the lab is made of, fetched or built once and kept under their pins."""

import hashlib
import shutil
import subprocess
from pathlib import Path

from tests.support import CACHE

CONDA = [
    *(f"kubernetes-{part}=1.34.3" for part in ("server", "node", "client")),
    "etcd=3.4.16",
    "coredns=1.8.4",
    "traefik=3.7.1",
]
# Unpacked, not installed: installing containerd would start it on the host.
DEBIAN = ["containerd", "runc", "containernetworking-plugins", "catatonit"]
PROVIDER = Path(__file__).with_name("provider")


def run(*command, **options):
    done = subprocess.run(
        list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=1500, **options
    )
    assert done.returncode == 0, f"{command} failed:\n{done.stdout[-4000:]}"
    return done.stdout


def cached(name, pins, build):
    """The folder that `build` fills. An interrupted build is begun again."""
    folder = CACHE / f"kube-{name}-{hashlib.sha256(repr(pins).encode()).hexdigest()[:12]}"
    done = folder.with_suffix(".done")
    if not (done.exists() and folder.exists()):
        shutil.rmtree(folder, ignore_errors=True)
        CACHE.mkdir(parents=True, exist_ok=True)
        build(folder)
        done.touch()
    return folder


def kubernetes():
    def build(folder):
        run("micromamba", "create", "-y", "-p", folder, "--override-channels", "-c", "conda-forge", *CONDA)

    return cached("conda", CONDA, build)


def runtime():
    def build(folder):
        folder.mkdir()
        run("apt-get", "download", *DEBIAN, cwd=folder)
        for package in folder.glob("*.deb"):
            run("dpkg", "-x", package, folder)
            package.unlink()

    return cached("debian", DEBIAN, build)


def provider():
    """A folder that holds pulumi-resource-kubernetes. Unoptimised, it builds much sooner."""

    def build(folder):
        flags = ["-buildvcs=false", "-gcflags=all=-N -l", "-ldflags=-s -w"]
        run("go", "build", *flags, "-o", folder / "pulumi-resource-kubernetes", ".", cwd=PROVIDER)

    return cached("provider", [(PROVIDER / name).read_bytes() for name in ("go.mod", "main.go")], build)
