"""From the hosts' surveys to a plan of the cluster, with every reason why it must not be built."""

import ipaddress
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

Facts = Mapping[str, Any]

SUPPORTED = ("debian 12", "debian 13", "ubuntu 22.04", "ubuntu 24.04")
RECORD_VERSION = 1
REMEMBERED = ("name", "address", "names", "port", "host_keys")
PLAIN_NAME = re.compile(r"\w[\w.-]*", re.ASCII)
PLAIN_PATH = re.compile(r"(/\w[\w.+-]*)+", re.ASCII)


def plan(
    group: Sequence[str], hostvars: Facts, outside: Sequence[Facts], settings: Facts, tags: Sequence[str], peers: bool
) -> dict[str, Any]:
    """`outside` holds the results of surveying the hosts that --limit leaves out; `peers` says to update them."""
    inside = _surveys({host: hostvars[host].get("mpi_survey", {}) for host in group})
    others = _surveys({result["item"]: result for result in outside})
    whole_run = "all" in tags
    # A host outside --limit that was never set up is not a member yet, but its name is as good as any.
    members_outside = [host for host, survey in others.items() if survey["remembered"]]
    surveys = inside | {host: others[host] for host in (members_outside if whole_run else others)}
    remembered = {
        host: member for survey in surveys.values() for host, member in survey["remembered"].get("members", {}).items()
    }
    claims = Counter(name for survey in surveys.values() for name in survey["own_names"])
    members = {}
    for host in sorted(group, key=lambda host: host != settings["head"]):
        if host in surveys:
            members[host] = _member(host, hostvars[host], surveys[host], claims, group)
        elif host in remembered:
            members[host] = {**remembered[host], "survey": None}

    server = settings["nfs_server"]
    ours = server in group and not settings["share_exists"]
    source = members[server]["address"] if server in members else server
    cluster = {
        "members": members,
        "outside": [host for host in members if host in surveys and host not in inside],
        "peers": members_outside if peers else [],
        "whole_run": whole_run,
        "nfs_server": server if ours else None,
        "nfs_source": f"{source}:{settings['share'] if ours else settings['nfs_export']}",
    }
    if settings["teardown"]:
        return {**cluster, "problems": list(_teardown_problems(inside, others, settings))}
    checks = {
        "always": _basic_problems,
        "account": _account_problems,
        "share": _share_problems,
        "runtime": _prefix_problems,
    }
    problems = list(_setting_problems(settings, group, members))
    for tag, check in checks.items():
        if whole_run or tag in (*tags, "always"):
            problems += [f"{host}: {problem}" for host in inside for problem in check(host, cluster, settings)]
    edited = inside | {host: others[host] for host in members_outside if peers}
    return {**cluster, "problems": [*problems, *_marker_problems(edited)]}


def user_keys(cluster: Facts, hostvars: Facts) -> dict[str, str]:
    """Each member's public key: the one just made, or else the one known before."""
    made = {host: hostvars[host].get("mpi_account_key", {}).get("ssh_public_key") for host in cluster["members"]}
    return {host: " ".join((made[host] or m["user_key"]).split()[:2]) for host, m in cluster["members"].items()}


def record(cluster: Facts, hostvars: Facts) -> dict[str, Any]:
    keys = user_keys(cluster, hostvars)
    members = {
        host: {key: member[key] for key in REMEMBERED} | {"user_key": keys[host]}
        for host, member in cluster["members"].items()
    }
    return {"version": RECORD_VERSION, "members": members}


def _surveys(results: Facts) -> dict[str, Facts]:
    return {host: json.loads(result["stdout"]) for host, result in results.items() if result.get("rc") == 0}


def _member(host: str, variables: Facts, survey: Facts, claims: Counter[str], group: Sequence[str]) -> dict[str, Any]:
    owned = survey["addresses"]
    login = variables.get("ansible_host", variables.get("ansible_ssh_host", host))
    routed = [address for address, interface in owned.items() if interface == survey["default_interface"]]
    # Container and VM bridges carry the same address on every host.
    real = [address for address, interface in owned.items() if not re.match("docker|virbr|br-|lxc|lxd|cni", interface)]
    earlier = survey["remembered"].get("members", {}).get(host, {}).get("address")
    guesses = [one for one in (login, earlier) if one in owned] or routed or (real if len(real) == 1 else [])
    address = variables.get("mpi_address") or next(iter(guesses), None)
    # Cloned hosts share a host name, which then can name none of them.
    own_names = [name for name in survey["own_names"] if claims[name] == 1 and name not in group]
    names = [*sorted(own_names, key=lambda name: "." not in name), host]
    names = [name for name in names if not _is_address(name) and not name.startswith("localhost")]
    return {
        "name": host if host in names else address,
        "address": address,
        "interface": owned.get(address),
        "names": names,
        "slots": variables.get("mpi_slots", survey["cores"]),
        "port": survey["ssh_ports"][0],
        "host_keys": survey["host_keys"],
        "user_key": survey["user_key"],
        "survey": survey,
    }


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def _setting_problems(settings: Facts, group: Sequence[str], members: Facts) -> Iterator[str]:
    """These values go into fstab, exports and shell profiles, which have no quoting in common."""
    for key in ("share", "prefix", "nfs_export"):
        if not PLAIN_PATH.fullmatch(settings[key]) and (key, settings[key]) != ("nfs_export", "/"):
            yield f"mpi_{key} is {settings[key]!r}; use an absolute path of letters, digits and ._+- with no final /."
    for key in ("user", "nfs_server"):
        if not PLAIN_NAME.fullmatch(settings[key]):
            yield f"mpi_{key} is {settings[key]!r}; use letters, digits and ._- alone."
    yield from _prefix_holds_data([member["survey"] for member in members.values() if member["survey"]], settings)
    if settings["uid"] < 1:
        yield "mpi_uid must be a number above 0."
    if settings["head"] not in group:
        yield f"mpi_head is {settings['head']}, which is not in the group mpi."
    server = settings["nfs_server"]
    if server in group and server not in members and not settings["share_exists"]:
        yield f"The NFS server {server} was never set up and is not in this run. Include it, or set mpi_nfs_server."


def _basic_problems(host: str, cluster: Facts, settings: Facts) -> Iterator[str]:
    member = cluster["members"][host]
    survey = member["survey"]
    if survey["system"] not in SUPPORTED:
        yield f"runs {survey['system']}; the roles support {', '.join(SUPPORTED)}. Remove it from the group mpi."
        return
    if not PLAIN_NAME.fullmatch(host) and not _is_address(host):
        yield "is no plain host name; rename it in the inventory and set ansible_host."
    if not member["interface"]:
        yield f"set mpi_address to one of its addresses: {', '.join(survey['addresses']) or 'it has none'}."
    elif twins := [h for h, other in cluster["members"].items() if h != host and other["address"] == member["address"]]:
        yield f"shares {member['address']} with {twins[0]}; list each machine once, or set mpi_address."
    if not re.fullmatch(r"0*[1-9]\d*", str(member["slots"])):
        yield f"mpi_slots is {member['slots']}; use a whole number above 0."


def _account_problems(host: str, cluster: Facts, settings: Facts) -> Iterator[str]:
    survey, user, uid = cluster["members"][host]["survey"], settings["user"], settings["uid"]
    if survey["user"]:
        if survey["user"]["uid"] != uid:
            yield f"{user} has uid {survey['user']['uid']}, not {uid}. Set mpi_uid to that, or pick another mpi_user."
    elif survey["uid_holder"]:
        yield f"uid {uid} is taken by {survey['uid_holder']}. Set mpi_uid to one that is free on every host."
    elif survey["gid_holder"] not in (None, user):
        yield f"gid {uid} is taken by {survey['gid_holder']}. Set mpi_uid to one that is free on every host."
    elif survey["group_gid"] not in (None, uid):
        yield f"the group {user} exists with gid {survey['group_gid']}. Set mpi_uid to that, or pick another mpi_user."


def _share_problems(host: str, cluster: Facts, settings: Facts) -> Iterator[str]:
    survey, path = cluster["members"][host]["survey"], settings["share"]
    nfs_mounted = survey["mount"] and survey["mount"]["type"].startswith("nfs")
    if settings["share_exists"]:
        if survey["share_state"] != "ok":
            yield f"mpi_share_exists is set, but {path} is {survey['share_state']}. Mount it first."
    elif host == cluster["nfs_server"]:
        if nfs_mounted:
            yield f"is to serve {path} but mounts it from {survey['mount']['source']}. Set mpi_nfs_server to that host."
    elif survey["has_exports"]:
        yield f"serves {path}, and mounting another server's would hide its files. Set mpi_nfs_server={host}."
    elif survey["share_holds_files"] and not survey["mount"]:
        yield f"{path} holds files that a mount would hide. Move them away, or set mpi_share."
    elif survey["foreign_fstab"]:
        yield f"/etc/fstab already mounts {path}. Set mpi_share_exists=true to use that mount, or set mpi_share."
    elif survey["mount"] and not survey["has_fstab_line"] and survey["mount"]["source"] != cluster["nfs_source"]:
        yield f"{survey['mount']['source']} is mounted on {path}. To use it, set mpi_share_exists=true."


def _prefix_problems(host: str, cluster: Facts, settings: Facts) -> Iterator[str]:
    survey = cluster["members"][host]["survey"]
    if survey["prefix_holds_files"] and not survey["prefix_is_ours"]:
        yield f"{settings['prefix']} holds files that are not clusterproof's. Set mpi_prefix to another folder."
    if problem := survey["own_mpi_problem"]:
        yield f"mpi_runtime_mpi_prefix, {survey['own_mpi']}, {problem}. Give the folder of the site's own MPI."


def _prefix_holds_data(surveys: Iterable[Facts], settings: Facts) -> Iterator[str]:
    paths = [settings["share"], *(survey["home"] for survey in surveys)]
    if kept := [path for path in paths if f"{path}/".startswith(f"{settings['prefix']}/")]:
        yield f"mpi_prefix holds {kept[0]}, and teardown removes all of mpi_prefix. Choose a folder of its own."


def _marker_problems(surveys: Facts) -> Iterator[str]:
    for host, survey in surveys.items():
        for path, lines in survey["damaged_markers"].items():
            yield (
                f"{host}: {path} has damaged markers, on line {' and '.join(map(str, lines))}. Leave one line "
                "`# BEGIN clusterproof` above one line `# END clusterproof`, with Unix line ends, or delete them all."
            )


def _teardown_problems(inside: Facts, outside: Facts, settings: Facts) -> Iterator[str]:
    """Found first, since a busy account or mount would stop a teardown halfway, and a job would lose its files."""
    yield from _prefix_holds_data(inside.values(), settings)
    yield from _marker_problems(inside)
    export_goes = any(survey["has_exports"] for survey in inside.values())
    for host, survey in {**inside, **(outside if export_goes else {})}.items():
        going = {
            "mpi": host in inside and (survey["prefix_is_ours"] or survey["has_settings"]),
            "account": host in inside and (survey["user"] or {}).get("comment") == settings["account_comment"],
            "share": survey["has_fstab_line"],
        }
        if busy := [one for one in survey["processes"] if any(going[use] and one[use] for use in going)]:
            named = ", ".join(f"{one['name']} (pid {one['pid']})" for one in busy[:5])
            yield f"{host}: is still running {named}. Let the jobs end and log {settings['user']} out, then run again."


class FilterModule:
    def filters(self) -> dict[str, Any]:
        return {"mpi_plan": plan, "mpi_user_keys": user_keys, "mpi_record": record}
