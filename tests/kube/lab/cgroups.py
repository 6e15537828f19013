"""A child of the caller's cgroup in each hierarchy, so that the lab stays within the caller's limits."""

from pathlib import Path


def create(name):
    mounts = [line.split() for line in Path("/proc/mounts").read_text().splitlines()]
    made = []
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        for _, mount, kind, options, *_ in mounts:
            version_1 = kind == "cgroup" and controllers.split(",")[0] in options.split(",")
            if version_1 or (kind == "cgroup2" and not controllers):
                group = Path(mount + path, name)
                group.mkdir(exist_ok=True)
                if version_1 and "cpuset" in controllers:
                    for setting in ("cpuset.cpus", "cpuset.mems"):
                        (group / setting).write_text((group.parent / setting).read_text())
                made.append(group)
    return made


def remove(groups):
    """Whether all are gone; one stays busy for a moment after its last process has ended."""
    try:
        for group in filter(Path.exists, groups):
            for folder in [*sorted(group.rglob("*/"), reverse=True), group]:
                folder.rmdir()
    except OSError:
        return False
    return True
