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
    files = [path for path in files if path != ROOT / "playbooks/roles"]  # a file, where git makes no links
    assert {f"clusterproof/{path.relative_to(ROOT)}" for path in files if path.suffix != ".pyc"} <= names
    assert {name.partition("/")[0] for name in names} == {"clusterproof"}


def test_a_checkout_links_no_module_and_has_one_name_for_each_module():
    folders = [ROOT / name for name in ("clusterproof", *CARRIED)]
    assert [path for folder in folders for path in folder.rglob("*") if path.is_symlink()] in (
        [],
        [ROOT / "playbooks/roles"],
    )
    for name in ("programs.storage", "stacks.config"):
        codes = [
            subprocess.run([sys.executable, "-c", f"import {one}"], cwd=ROOT, capture_output=True).returncode
            for one in (f"clusterproof.{name}", name)
        ]
        assert codes == [0, 1]
