"""A host as the user described it."""

import re
from dataclasses import dataclass, field
from typing import Any

MOST_HOSTS = 100_000
# No leading dash, which ssh would take for an option.
PLAIN_NAME = re.compile(r"\w[\w.-]{0,252}", re.ASCII)


@dataclass
class Host:
    name: str
    slots: int | None = None  # None: as many as it has cores
    ssh_host: str | None = None
    ssh_port: int | None = None
    ssh_user: str | None = None
    ssh_options: list[str] = field(default_factory=list)
    password: str | None = field(default=None, repr=False)
    sudo_password: str | None = field(default=None, repr=False)
    mpi_user: str | None = None  # the user to switch to after logging in, if that user exists
    mpi_address: str | None = None
    gpus: int = 0
    local: bool = False
    prefix: list[str] = field(default_factory=list)  # runs a command there, in place of ssh


@dataclass
class HostList:
    hosts: list[Host]
    source: str
    dialect: str
    # Why each launcher, "hydra" or "open-mpi", would misread the file as it stands.
    objections: dict[str, list[str]] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)
    # Each host's slot count, where it was written like an SSH port. Only the host's CPUs can tell which it is.
    possible_ports: dict[str, int] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)  # an inventory's variables for the whole cluster
