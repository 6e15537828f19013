"""A FUSE file system over a folder. The first part of a path chooses which operations fail.

It imitates what people report of DBFS and volumes, and proves nothing about those services.
"""

import errno
import itertools
import os
import sys
from pathlib import Path

import mfusepy

FAULTS = {
    "founding": {"rename", "edit"},
    "sequential": {"edit"},
    "no-overwrite": {"replace"},
    "sporadic": {"one rename in five"},
}


def fail_if(path, fault, number, condition=True):
    if condition and fault in FAULTS[path.split("/")[1]]:
        raise mfusepy.FuseOSError(number)


class FlakyMount(mfusepy.Operations):
    use_ns = True

    def __init__(self, backing):
        self.backing, self.renames = backing, itertools.count()
        for name in FAULTS:
            (backing / name).mkdir()

    def real(self, path):
        return self.backing / path.lstrip("/")

    def getattr(self, path, fh=None):
        status = self.real(path).lstat()
        return {key: getattr(status, key) for key in ("st_mode", "st_size", "st_nlink")}

    def readdir(self, path, fh):
        return [".", "..", *(entry.name for entry in self.real(path).iterdir())]

    def mkdir(self, path, mode):
        self.real(path).mkdir(mode)

    def rmdir(self, path):
        self.real(path).rmdir()

    def unlink(self, path):
        self.real(path).unlink()

    def create(self, path, mode, fi=None):
        return os.open(self.real(path), os.O_RDWR | os.O_CREAT | os.O_TRUNC, mode)

    def open(self, path, flags):
        fail_if(path, "edit", errno.ENOTSUP, flags & os.O_APPEND)
        return os.open(self.real(path), flags)

    def release(self, path, fh):
        os.close(fh)

    def read(self, path, size, offset, fh):
        return os.pread(fh, size, offset)

    def write(self, path, data, offset, fh):
        fail_if(path, "edit", errno.ENOTSUP, offset != os.fstat(fh).st_size)
        return os.pwrite(fh, data, offset)

    def truncate(self, path, length, fh=None):
        os.truncate(self.real(path), length)

    def rename(self, old, new):
        fail_if(old, "rename", errno.EIO)
        fail_if(old, "replace", errno.EIO, self.real(new).exists())
        fail_if(old, "one rename in five", errno.EIO, next(self.renames) % 5 == 0)
        self.real(old).rename(self.real(new))


if __name__ == "__main__":
    mfusepy.FUSE(FlakyMount(Path(sys.argv[1])), sys.argv[2], foreground=True, nothreads=True)
