"""No secret reaches a terminal or a report."""

import json

import pytest
from clusterproof.programs.runtime.redaction import redact

from clusterproof.common.errors import BadInput
from clusterproof.data.locations import refuse_credentials
from tests.support import clusterproof

SECRET = "wJalr/K7MDENG+bPxRfiCY"


@pytest.mark.parametrize(
    "text",
    [
        f"s3://AKIAFAKE:{SECRET}@bucket/x",
        f"https://ann:p@{SECRET}@index.example/simple",
        f"http://127.0.0.1:8888/tree?token={SECRET}&next=1",
        f"/login?next=%2Ftree%3Ftoken%3D{SECRET}",
        f"GET /c?sv=1&sig={SECRET}",
        f"AccountName=a;AccountKey={SECRET};",
        f"AWS_SECRET_ACCESS_KEY={SECRET}",
        f"aws_secret_access_key = {SECRET}",
        f'{{"password": "two words {SECRET}"}}',
        f"Authorization: Bearer {SECRET}",
        f"jupyter lab --NotebookApp.token='{SECRET}'",
        f"login --client-secret {SECRET}",
    ],
)
def test_a_secret_is_hidden_once(text):
    assert not any(part in redact(text) for part in ("wJalr", "K7MDENG", "bPxRfiCY"))
    assert redact(redact(text)) == redact(text)


@pytest.mark.parametrize(
    "text",
    [
        "abfss://data@account.dfs.core.windows.net/train",
        "https://registry:5000/image@sha256:0123",
        "mpi@node2: Permission denied (publickey,password).",
        "token slots not supported at this time",
        "sudo: a password is required",
    ],
)
def test_other_text_stays(text):
    assert redact(text) == text


def test_the_value_of_a_secret_variable_is_hidden_but_not_a_path_to_one(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", SECRET)
    monkeypatch.setenv("ANSIBLE_VAULT_PASSWORD_FILE", "/etc/vault.txt")
    assert redact(f"{SECRET} in /etc/vault.txt") == "[hidden] in /etc/vault.txt"


@pytest.mark.parametrize(
    "url", ["s3://ID:ab/cd@bucket", "S3A://ID:/ab@bucket/x", "s3://ID%3Aab/cd@b", "s3://KEY@b", " abfss://c:a/b@host"]
)
def test_a_url_with_credentials_is_refused(url):
    with pytest.raises(BadInput, match="neither a password"):
        refuse_credentials(url)


@pytest.mark.parametrize(
    "url", ["s3://bucket/run-10:30/a@b", "abfss://data@account.dfs.core.windows.net/a:b", "/a:b@c"]
)
def test_a_colon_or_an_at_sign_further_on_is_no_credential(url):
    refuse_credentials(url)
    assert redact(url) == url


@pytest.mark.parametrize(
    "log",
    [
        f"[W ServerApp] 400 GET /api/kernels/0b5e/channels?session_id=1&token={SECRET} (10.0.0.4) 1.9ms\n",
        f"Jupyter is running at http://127.0.0.1:8888/tree?token={SECRET}\n",
        f"?token={SECRET} {'.' * 380} Stale file handle\n",
    ],
    ids=["a line that names a cause", "the end of a log", "cut from its name"],
)
def test_explain_copies_no_token(log):
    result = clusterproof("explain", "--json", "-", input=log)
    (finding,) = json.loads(result.stdout)["findings"]
    assert finding["evidence"] or "tree?token=" in finding["found"]
    assert "bPxRfiCY" not in result.stdout + result.stderr


@pytest.mark.parametrize("ending", ["raise KeyError(text)", "print(text, flush=True); os.abort()"])
def test_what_a_failing_mpi_job_says_is_redacted_in_every_format(tmp_path, ending):
    text = "os.environ['WANDB_API_KEY'] + ' http://hub/?token=' + 'f00d' * 4"
    (tmp_path / "job.py").write_text(f"import os\ntext = {text}\n{ending}\n")
    formats = ["--json", "r.json", "--junit", "r.xml", "--html", "r.html"]
    flags = ["--local", "--quick", "--script", "job.py", *formats]
    result = clusterproof("validate", *flags, cwd=tmp_path, env={"WANDB_API_KEY": SECRET})
    for shown in [result.stdout, *((tmp_path / name).read_text() for name in formats[1::2])]:
        assert "[hidden] http://hub/?token=[hidden]" in shown
        assert SECRET not in shown and "f00df00d" not in shown
