"""How validation did on each fault that was injected for real."""

from rich.console import Console
from rich.table import Table


class Scorecard:
    def __init__(self):
        self.rows = []

    def record(self, cause, report, *, hosts=None, form="", repaired=None):
        """Add a row, and fail unless `report` names `cause` once, on `hosts`, and fails for nothing else.

        `hosts` is None for a fault that belongs to no host; `repaired` is None where no repair was tried.
        """
        mine = [finding for finding in report["findings"] if finding["cause"] == cause]
        others = [f for f in report["findings"] if f["cause"] != cause and f["severity"] == "fail"]
        right_cause = len(mine) == 1 and not others
        right_host = None if hosts is None else bool(mine) and sorted(mine[0]["hosts"]) == sorted(hosts)
        marks = (bool(mine or others), right_cause, right_host, repaired)
        self.rows.append((report["target"]["kind"], cause, form, marks, report["seconds"]))
        assert False not in marks, f"{marks} {report['findings']}"

    def table(self):
        table = Table(
            "target", "cause", "form", "noticed", "right cause", "right host", "repaired", "seconds", box=None
        )
        for kind, cause, form, marks, seconds in self.rows:
            words = [{True: "yes", False: "NO", None: "-"}[mark] for mark in marks]
            table.add_row(kind, cause, form, *words, f"{seconds:.1f}")
        console = Console(width=150, color_system=None)
        with console.capture() as capture:
            console.print(table)
        named = {cause for _, cause, _, marks, _ in self.rows if False not in marks} - {"unknown"}
        return f"{capture.get()}\n{len(named)} causes named rightly, in {len(self.rows)} injections"
