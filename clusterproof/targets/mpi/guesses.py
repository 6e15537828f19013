"""Finds a cluster's MPI, Python and share, where the user has not named them."""

from collections import Counter
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from clusterproof.programs.frameworks import TITLES
from clusterproof.targets.mpi.launch.build import Build

if TYPE_CHECKING:
    from clusterproof.targets.mpi.cluster import Cluster

USUAL_SHARE = "/var/nfs"
NETWORK_FILE_SYSTEMS = ("nfs", "nfs4", "lustre", "gpfs", "beegfs", "ceph", "cifs", "fuse.glusterfs", "fuse.sshfs")


def find_build(cluster: "Cluster") -> Build:
    """The launcher and Python that the head would use, and what each host has at those paths."""
    client, head, seconds = cluster.client, cluster.head, cluster.seconds(8)
    asked: dict[str, Any] = {"mpiexec": cluster.options.mpiexec, "python": cluster.options.python, "seconds": seconds}
    found = client.ask_head("software.find", within=10, may_hang=True, is_local=cluster.hosts[head].local, **asked)
    if found is None:
        return Build("mpiexec", "python3", {}, dict.fromkeys([head]), head)
    if not (found["has_mpiexec"] and found["has_mpi4py"]):  # the others show what the head should have
        for other in client.ask("software.find", cluster.peers(head)[:4], may_hang=True, **asked).values():
            for key, proof in (("mpiexec", "has_mpiexec"), ("python", "has_mpi4py")):
                if other and other[proof] and not found[proof]:
                    found |= {key: other[key], proof: True}
    paths = {key: found[key] for key in ("mpiexec", "python", "environment")}
    libmpi = ""
    should_have_mpi4py = cluster.has_roles and not cluster.options.python
    if found["has_mpiexec"] and not (found["has_mpi4py"] or should_have_mpi4py):
        libmpi = client.ask_head("software.library", mpiexec=found["mpiexec"], seconds=seconds)
        paths["environment"] = {**found["environment"], "CLUSTERPROOF_LIBMPI": libmpi}
    hosts = client.ask("software.inspect", within=11, may_hang=True, bundle=client.programs(), seconds=seconds, **paths)
    build = Build(found["mpiexec"], found["python"], found["environment"], hosts, head, found["wrappers"], libmpi)
    packages = [name for host in hosts for name in build.packages(host)]
    expects_mpi = found["has_mpiexec"] or cluster.options.mpiexec or cluster.has_roles or "mpi4py" in packages
    return replace(build, is_without_mpi=not expects_mpi and any(name in TITLES for name in packages))


def find_share(cluster: "Cluster") -> str | None:
    """The folder that was named, or the roles' own. Else a guess: /var/nfs, or a network mount that is ours."""
    if named := cluster.options.share or cluster.host_list.settings.get("share"):
        return str(named).rstrip("/") or "/"
    if cluster.provisioned or cluster.kind == "local":
        return USUAL_SHARE if cluster.provisioned else None
    mounts = [mount for table in cluster.survey.mounts.values() for mount in table]
    mounted = Counter(mount["path"] for mount in mounts if mount["type"] in NETWORK_FILE_SYSTEMS)
    home = cluster.facts[cluster.head]["home"]
    guesses = [USUAL_SHARE, *(home if home.startswith(f"{path}/") else path for path, _ in mounted.most_common())]
    # A site's read-only /apps is no share, and neither is the root of its /home. One that hangs may be.
    answers = cluster.client.ask("share.writable", paths=guesses, seconds=cluster.seconds(3)).values()
    usable = (path for index, path in enumerate(guesses) if any(answer[index] is not False for answer in answers))
    return USUAL_SHARE if USUAL_SHARE in mounted else next(usable, None)
