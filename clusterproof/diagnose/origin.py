"""Detects which kind of target a log came from, so that the Recheck command suits that target."""

import re

_VALIDATE = re.compile(
    r"clusterproof validate (?:TARGET|-[fi] \w+|--kubeconfig FILE --namespace NAME|--databricks \w+)(.*)"
)
_PREFIXES = {"mpi": "mpi", "ansible": "mpi", "kubernetes": "kube|jupyter", "databricks": "spark", "spark": "spark"}
_PREFIXES |= {"torch": r"mpi\.(?!world|launch)", "slurm": "mpi|slurm"}
_FLAGS = {
    "mpi": "-f MACHINEFILE",
    "kubernetes": "--kubeconfig FILE --namespace NAME",
    "databricks": "--databricks PROFILE",
}
_FLAGS |= {"spark": "--spark MASTER", "ansible": "-i INVENTORY", "torch": "-i INVENTORY", "slurm": "-i INVENTORY"}
# Checked in this order, because Spark and MPI may themselves run on Kubernetes.
_KEYWORDS = {
    "databricks": ("databricks", "/dbfs", "dbfs:", "/volumes/"),
    "spark": ("org.apache.spark", "pyspark", "py4j", "tasksetmanager", "spark.executor", "spark.yarn"),
    "kubernetes": (
        "kubelet",
        "kubectl",
        "kubernetes",
        "default-scheduler",
        "nodes are available",
        "mountvolume",
        ".svc",
    ),
    "ansible": ("task [", "fatal: [", "play recap", "ansible"),
    "mpi": (
        "mpiexec",
        "mpirun",
        "hydra",
        "mpi_",
        "mpi4py",
        "open mpi",
        "mpir_",
        "bad termination",
    ),
    "torch": ("torch", "nccl", "c10d", "gloo", "deepspeed", "lightning", "[rank", "exitcode", "process group", "ddp"),
    "slurm": ("srun", "sbatch", "salloc", "slurm"),
}


def origins_of(text: str) -> list[str]:
    """The platforms and launchers that a log speaks of. The first decides the Recheck command."""
    folded = text.lower()
    return [kind for kind, keywords in _KEYWORDS.items() if any(keyword in folded for keyword in keywords)]


def recheck(settle: str, origin: str) -> str:
    """Adapt a cause's `settle` command to the kind of target that `origin` names."""
    command = _VALIDATE.fullmatch(settle)
    if not (command and origin in _FLAGS):
        return settle
    rest = command[1]
    # If --only names another target's check, drop the prefix of a shared check, or else drop all the flags.
    if re.search(rf"--only (?!{_PREFIXES[origin]}|gpu\.|\w+$)", rest):
        shared = re.sub(r"--only \w+\.(data|checkpoints|links)$", r"--only \1", rest)
        rest = shared if shared != rest else ""
    return f"clusterproof validate {_FLAGS[origin]}{rest}"
