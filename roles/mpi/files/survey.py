"""Prints as JSON what the roles need to know of this host. Changes nothing. Its argument is the settings, as JSON."""

from __future__ import annotations

import grp
import json
import os
import platform
import pwd
import re
import socket
import subprocess
import sys
from pathlib import Path
from typing import Any


def output(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, timeout=60).stdout.decode(errors="replace")
    except (OSError, subprocess.TimeoutExpired):
        return ""


def text(path: str | Path) -> str:
    try:
        return Path(path).read_text(errors="replace")
    except OSError:
        return ""


def table(path: str) -> list[list[str]]:
    """The rows of a file in the style of fstab or hosts."""
    rows = [line.partition("#")[0].split() for line in text(path).splitlines()]
    return [[cell.replace("\\040", " ") for cell in row] for row in rows if len(row) > 1]


def network() -> dict[str, Any]:
    links = json.loads(output("ip", "-json", "-4", "address") or "[]")
    routes = json.loads(output("ip", "-json", "-4", "route", "show", "default") or "[]")
    hostname, hosts = socket.gethostname(), table("/etc/hosts")
    short = hostname.partition(".")[0]
    own_rows = [row for row in hosts if hostname in row]
    return {
        "addresses": {
            entry["local"]: link["ifname"]
            for link in links
            for entry in link["addr_info"]
            if not entry["local"].startswith("127.")
        },
        "default_interface": routes[0].get("dev") if routes else None,
        "own_names": sorted({hostname, *(name for row in own_rows for name in row if name.startswith(f"{short}."))}),
        "loopback_names": [name for row in hosts if row[0].startswith("127.") or row[0] == "::1" for name in row[1:]],
        "cloud_init": Path("/etc/cloud/cloud.cfg.d").is_dir(),
    }


def sshd() -> dict[str, Any]:
    config = [line.split(None, 1) for line in output("/usr/sbin/sshd", "-T").splitlines()]
    keys = [row[1] + ".pub" for row in config if row[0] == "hostkey"] or Path("/etc/ssh").glob("ssh_host_*.pub")
    return {
        "ssh_ports": [int(row[1]) for row in config if row[0] == "port"] or [22],
        "host_keys": sorted(" ".join(text(key).split()[:2]) for key in keys if text(key)),
    }


def account(name: str, uid: int) -> dict[str, Any]:
    def lookup(function: Any, key: str | int) -> Any:
        try:
            return function(key)
        except KeyError:
            return None

    user, holder, group = lookup(pwd.getpwnam, name), lookup(pwd.getpwuid, uid), lookup(grp.getgrgid, uid)
    namesake = lookup(grp.getgrnam, name)
    home = user.pw_dir if user else f"/home/{name}"
    logins = [name for name in (".bash_profile", ".bash_login") if Path(home, name).exists()]
    folders = [folder for folder in (Path(home), Path(home, ".ssh")) if folder.is_dir()]
    return {
        "user": user and {"uid": user.pw_uid, "gid": user.pw_gid, "comment": user.pw_gecos},
        "uid_holder": holder and holder.pw_name,
        "gid_holder": group and group.gr_name,
        "group_gid": namesake and namesake.gr_gid,
        "home": home,
        "profiles": [".bashrc", *logins, ".profile"][:2],  # a login shell reads only the first that exists
        "open_folders": [str(folder) for folder in folders if folder.stat().st_mode & 0o022],
        "user_key": " ".join(text(f"{home}/.ssh/id_clusterproof.pub").split()[:2]),
    }


def holds_files(path: str) -> bool:
    return Path(path).is_dir() and any(entry.name != "lost+found" for entry in Path(path).iterdir())


def share(path: str, user: str) -> dict[str, Any]:
    mounts = [row for row in table("/proc/self/mounts") if row[1] == path]
    # A dead NFS mount blocks whoever touches it, so only children with a deadline do.
    stat = output("sh", "-c", 'LC_ALL=C timeout -s KILL 10 stat --file-system --format=ok -- "$0" 2>&1', path)
    state = {"ok": "ok", "Stale": "stale", "No such": "absent"}
    found = next((word for sign, word in state.items() if sign in stat.rpartition(": ")[2]), "dead")
    read = ["timeout", "-s", "KILL", "10", "/usr/sbin/runuser", "-u", user, "--", "cat", f"{path}/machinefile"]
    others = re.sub(r"(?ms)^# BEGIN clusterproof$.*?^# END clusterproof$", "", text("/etc/fstab")).splitlines()
    return {
        "share_state": found,
        "mount": {"source": mounts[-1][0], "type": mounts[-1][2]} if mounts else None,
        "share_holds_files": found == "ok" and not (mounts and "nfs" in mounts[-1][2]) and holds_files(path),
        "foreign_fstab": [line for line in others if line.partition("#")[0].split()[1:2] in ([path], [f"{path}/"])],
        "exported": sorted(row[1].partition("(")[0] for row in table("/var/lib/nfs/etab") if row[0] == path),
        "has_exports": Path("/etc/exports.d/clusterproof.exports").exists(),
        "has_fstab_line": "# BEGIN clusterproof" in text("/etc/fstab"),
        "mounted_as": text("/etc/clusterproof/mounted").strip(),
        "machinefile": output(*read) if found == "ok" else "",
    }


def software(prefix: str) -> dict[str, Any]:
    release = dict(re.findall(r'(?m)^(\w+)="?([^"\n]*)', text("/etc/os-release")))
    wanted = ["python3-venv", "nfs-common", "nfs-kernel-server", "nftables"]
    states = output("dpkg-query", "--show", "--showformat=${db:Status-Status} ${Package}\n", *wanted).splitlines()
    return {
        "system": f"{release.get('ID', platform.system())} {release.get('VERSION_ID', '')}".strip(),
        "architecture": platform.machine(),
        "packages": [line.split()[1] for line in states if line.startswith("installed ")],
        "dpkg_interrupted": holds_files("/var/lib/dpkg/updates") or any("half" in s or "unpacked" in s for s in states),
        "prefix_is_ours": Path(prefix, ".clusterproof").is_dir(),
        "prefix_holds_files": holds_files(prefix),
        "has_settings": Path("/etc/clusterproof").is_dir(),
        "has_firewall": Path("/etc/clusterproof/firewall.nft").exists(),
        "firewall_is_loaded": text("/run/clusterproof-firewall") == text("/etc/clusterproof/firewall.nft"),
        "remembered": json.loads(text("/etc/clusterproof/members.json") or "{}"),
    }


def damaged_markers(paths: list[str]) -> dict[str, list[int]]:
    """The marker lines of each file that has no single whole pair. Ansible would delete between the wrong two."""
    damaged = {}
    for path in (path for path in paths if os.access(path, os.R_OK)):
        lines = enumerate(Path(path).read_bytes().splitlines(keepends=True), 1)
        markers = {n: line for n, line in lines if re.fullmatch(rb"\W*#\s*(BEGIN|END)\s+clusterproof\s*", line)}
        if markers and list(markers.values()) != [b"# BEGIN clusterproof\n", b"# END clusterproof\n"]:
            damaged[path] = list(markers)
    return damaged


def own_mpi_problem(folder: str, prefix: str) -> str:
    """Why the site's own MPI cannot take the MPICH wheel's place, or nothing."""
    root = Path(folder)
    if not root.is_absolute() or not root.is_dir():
        return "is no folder"
    if not os.access(root / "bin/mpiexec", os.X_OK):
        return "has no bin/mpiexec"
    if (root / "bin/mpiexec").resolve() == Path(prefix, "bin/mpiexec").resolve():
        return "is the MPICH that it would replace"
    if not any(path.exists() for pattern in ("lib*/libmpi*.so*", "lib*/*/libmpi*.so*") for path in root.glob(pattern)):
        return "has no libmpi.so under lib"
    return ""


def processes(uid: int | None, prefix: str, share: str) -> list[dict[str, Any]]:
    """The processes that are the MPI user's or use the environment or the share, other than this login's own."""

    def link(path: Path) -> str:
        try:
            return os.readlink(path)  # noqa: PTH115 (asks no file system, so a dead mount cannot block it)
        except OSError:
            return ""

    def status(pid: int | str, field: str) -> int:
        return int(next(iter(re.findall(rf"(?m)^{field}:\s+(\d+)", text(f"/proc/{pid}/status"))), -1))

    ancestors = [os.getpid()]
    while (parent := status(ancestors[-1], "PPid")) > 0:
        ancestors.append(parent)
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        command, name = text(folder / "cmdline"), text(folder / "comm").strip()
        if int(folder.name) in ancestors or not command:
            continue
        try:
            files = [link(path) for path in (folder / "cwd", *(folder / "fd").iterdir())]
        except OSError:
            continue
        files += [*command.split("\0")[:1], *re.findall(r"(?m) (/.*)$", text(folder / "maps"))]
        uses = {
            "account": status(folder.name, "Uid") == uid,
            "mpi": any(f"{file}/".startswith(f"{prefix}/") for file in files)
            or bool(re.match("hydra_pmi|mpiexec|mpirun|orted|prted", name)),
            "share": any(f"{file}/".startswith(f"{share}/") for file in files),
        }
        if any(uses.values()):
            found.append({"pid": int(folder.name), "name": name, **uses})
    return found


def physical_cores() -> int:
    siblings = {
        text(f"/sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list") or n for n in os.sched_getaffinity(0)
    }
    return len(siblings)


if __name__ == "__main__":
    settings = json.loads(sys.argv[1])
    survey = {
        "cores": physical_cores(),
        **network(),
        **sshd(),
        **account(settings["user"], settings["uid"]),
        **share(settings["share"], settings["user"]),
        **software(settings["prefix"]),
    }
    in_home = [*survey["profiles"], ".ssh/authorized_keys", ".ssh/known_hosts", ".ssh/config"]
    managed = ["/etc/hosts", "/etc/fstab", "/etc/exports.d/clusterproof.exports"]
    survey["damaged_markers"] = damaged_markers(managed + [f"{survey['home']}/{name}" for name in in_home])
    own_mpi = survey["own_mpi"] = settings["own_mpi"]
    # An MPI on a share that is not mounted yet can be looked at only later, by the runtime role.
    mounted = survey["share_state"] == "ok" and (survey["mount"] or survey["share_holds_files"])
    later = own_mpi.startswith(f"{settings['share']}/") and not mounted
    survey["own_mpi_problem"] = own_mpi_problem(own_mpi, settings["prefix"]) if own_mpi and not later else ""
    if settings["teardown"]:
        uid = survey["user"] and survey["user"]["uid"]
        survey["processes"] = processes(uid, settings["prefix"], settings["share"])
    print(json.dumps(survey))
