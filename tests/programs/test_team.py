"""Real processes that meet over TCP, as on Kubernetes and Spark."""

import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack

from clusterproof.programs.records import FINISHED, VIEW, as_line, parse
from clusterproof.programs.silence import Silence

from clusterproof.bundle import bundle


def test_a_late_rank_is_waited_for_and_all_see_each_others_files(tmp_path):
    (tmp_path / "programs.pyz").write_bytes(bundle())
    command = [sys.executable, tmp_path / "programs.pyz", "storage_probe", "try", f"--dir={tmp_path}/d", "--token=t"]
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(3)]
        peers = " ".join(f"127.0.0.1:{one.getsockname()[1]}" for one in held)

    def start(rank):
        place = {"CLUSTERPROOF_RANK": str(rank), "CLUSTERPROOF_SIZE": "3", "CLUSTERPROOF_PEERS": peers}
        return subprocess.Popen([*command, "--seconds=0"], env=os.environ | place, stdout=subprocess.PIPE, text=True)

    ranks = [start(1), start(2)]
    next(line for line in ranks[0].stdout if "Connection refused" in line)
    ranks.append(start(0))
    emitted = parse("".join(rank.stdout.read() for rank in ranks))
    assert [rank.wait() for rank in ranks] == [0, 0, 0]
    assert ([view["sees"] for view in VIEW.of(emitted)], len(FINISHED.of(emitted))) == ([[0, 1, 2]] * 3, 3)
    assert not any((tmp_path / "d").iterdir())


def test_the_allowed_silence_follows_the_last_stage(monkeypatch):
    now = [0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    silence = Silence(starting=100, quiet=10, meeting=40)
    for record, allowed in (({"stage": "meeting"}, 40), ({"stage": "reading"}, 100), ({"stage": "", "step": 0}, 10)):
        output, verdicts = as_line({"kind": "progress", **record}), []
        for seconds in (0, allowed, 1):
            now[0] += seconds
            verdicts.append(silence.has_run_out(output))
        assert verdicts == [False, False, True]
