import subprocess
import sys
import zipfile

from tests.support import ROOT

CARRIED = ("examples", "playbooks", "programs", "roles", "stacks")


def test_the_wheel_carries_every_file_under_one_import_name(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation", "-o", tmp_path, ROOT], check=True, capture_output=True
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        names = {name for name in wheel.namelist() if ".dist-info/" not in name}
    files = [path for folder in CARRIED for path in (ROOT / folder).rglob("*") if path.is_file()]
    assert {f"clusterproof/{path.relative_to(ROOT)}" for path in files if path.suffix != ".pyc"} <= names
    assert {name.partition("/")[0] for name in names} == {"clusterproof"}
