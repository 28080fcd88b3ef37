"""Secrets, control characters, absurd recipes and Ctrl-C: one line each, and nothing that acts or leaks."""

import json
import subprocess
import sys

import pytest
from project import ask

from safelight.cli.output.summary import show_outcome
from safelight.configs import UserError, load_recipe
from safelight.flows.artifacts import _dataset
from safelight.store.failures import message_of

SECRET = "dummy5ecret"
ACTIVE = "\x1b\u202e\u200f\u2066\x9b"


@pytest.mark.parametrize(
    "url",
    [
        f"https://{SECRET}@localhost/a",
        f"s3://key:{SECRET}/x@bucket/a",
        f"sftp://me:{SECRET}@localhost/a",
        f"simplecache::s3://{SECRET}@bucket/a",
        f"memory://a/b?x=1&Password={SECRET}",
        f"https://localhost/a#access_token={SECRET}",
    ],
)
@pytest.mark.parametrize(
    "setting", ["store", "export.to", "datasets.0.path", "model.source", "train.steps", ""]
)
def test_credentials_in_a_url_are_refused_and_not_shown(project, url, setting):
    with pytest.raises(UserError) as caught:
        load_recipe(project.write(), [f"{setting}={url}" if setting else url])
    assert SECRET not in str(caught.value)
    assert SECRET not in message_of(OSError(2, "No such file", url))


@pytest.mark.parametrize(
    "url", ["abfs://container@account.example/a", "hf://datasets/a/b@main/c", "sftp://me@host/a"]
)
def test_a_container_a_revision_or_a_login_is_no_credential(project, url):
    assert load_recipe(project.write(store=url)).store == url


@pytest.mark.slow
def test_prefect_stores_no_credentials_of_a_call_from_python(filled, served):
    filled.write()
    code = (
        f"from safelight.flows import finetune; finetune('recipe.toml', set=['store=s3://{SECRET}@bucket/a'])"
    )
    done = subprocess.run([sys.executable, "-c", code], cwd=filled.root, capture_output=True, text=True)
    assert "holds credentials" in done.stderr
    stored = json.dumps([ask(served, f"{kind}/filter", {}) for kind in ("flow_runs", "logs")])
    assert '"set": ["***"]' in stored
    assert SECRET not in stored


@pytest.mark.skipif(sys.platform == "win32", reason="its file names cannot hold these")
def test_control_and_direction_characters_stay_inert(fake, capsys):
    fake.add_image(f"a{ACTIVE}.png", 8, "x").write_bytes(b"")
    for caption in fake.data.glob("0*.txt"):
        caption.write_text(f"a {ACTIVE} star", "utf-8")
    outcome = fake.run(evaluate={"prompts": None}).outcome
    show_outcome(outcome)
    pages = [open(outcome.files[name], encoding="utf-8").read() for name in ("report", "model card")]  # noqa: SIM115
    for text in (*pages, _dataset(fake.last)):
        assert "\\u202e" in text
        assert not set(ACTIVE) & set(text + capsys.readouterr().out)


@pytest.mark.parametrize("deep", ["[" * 50_000 + "]" * 50_000, "{a=" * 5000 + "1" + "}" * 5000])
def test_a_recipe_nested_absurdly_deep(project, deep):
    path = project.write()
    with pytest.raises(UserError, match=r"^[^\n]{,200}$"):
        load_recipe(path, [f"seed={deep}"])
    path.write_text(f"seed = {deep}")
    with pytest.raises(UserError, match=r"^[^\n]{,300}$"):
        load_recipe(path)


@pytest.mark.skipif(sys.platform == "win32", reason="it has drives")
@pytest.mark.parametrize("changes", [{"store": "D:\\safelight"}, {"export": {"to": "c:/out"}}])
def test_a_windows_drive_elsewhere(fake, changes):
    with pytest.raises(UserError, match="is a Windows drive"):
        fake.run(**changes)


@pytest.mark.slow
@pytest.mark.parametrize("module", ["typer", "pyarrow", "prefect.flow_engine"])
def test_ctrl_c_while_a_library_loads(filled, module):
    filled.write()
    code = (
        "import signal, sys; signal.signal(signal.SIGINT, signal.default_int_handler);"
        f"sys.addaudithook(lambda e, a: e == 'import' and a[0] == {module!r} "
        "and signal.raise_signal(signal.SIGINT));"
        "from safelight.cli.__main__ import main; main()"
    )
    command = [sys.executable, "-P", "-c", code, "run", "recipe.toml", "--json"]
    done = subprocess.run(command, cwd=filled.root, capture_output=True, text=True)
    assert (done.returncode, done.stderr.strip()) == (1, "Stopped. The same command resumes from here.")
    assert json.loads(done.stdout)["status"] == "stopped"
