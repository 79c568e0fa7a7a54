"""What `covey submit` hands to a cluster. Every credential here is made up."""

import inspect
import json
import os
import runpy
import shlex
import subprocess
import sys
import zipfile
from types import SimpleNamespace

import pytest

from covey import cli
from covey.cli import main
from covey.cluster.hosting.submission import client, credentials
from covey.common import secrets
from tests.covey.test_submit import write

KEY = "-----BEGIN OPENSSH " + "PRIVATE KEY-----\nbWFkZSB1cA==\n"


def git(folder, *words):
    subprocess.run(["git", *words], cwd=folder, check=True, capture_output=True)


@pytest.fixture
def project(tmp_path, monkeypatch):
    write(tmp_path, "repository/project/env.py", "home/.gitconfig")
    for name in ("HOME", "XDG_CONFIG_HOME"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    monkeypatch.setattr(secrets, "_known", {})
    monkeypatch.chdir(tmp_path / "repository/project")
    return tmp_path / "repository/project"


@pytest.fixture
def submit(project, monkeypatch, capsys):
    """Gives the archive's files as Ray's client gets them, what was printed, and the rest of the request."""

    def run(flags="", command=""):
        sent = SimpleNamespace(files=None)

        def submit_job(**request):
            with zipfile.ZipFile(request["runtime_env"]["working_dir"]) as archive:
                sent.files = {name: archive.read(name) for name in archive.namelist()}
            sent.request = request

        monkeypatch.setattr(client, "JobSubmissionClient", lambda *_: SimpleNamespace(submit_job=submit_job))
        own = f"--address 127.0.0.1:1 --no-wait --no-check --no-ship-covey {flags}"
        sent.status = main(shlex.split(f"submit {own} -- train ppo CartPole-v1 {command}"))
        sent.printed = "".join(capsys.readouterr())
        return sent

    return run


def test_nothing_that_git_ignores_is_uploaded_from_a_subfolder(project, submit, tmp_path):
    git(project.parent, "init")
    write(project.parent, ".gitignore", text=".env\nkey.pem\n*.private\n!shared.private\n/project/out/\n")
    write(project.parent, ".git/info/exclude", text="notes.md")
    write(tmp_path, "home/git/ignore", text="*.swp")
    write(
        project, ".env", "key.pem", "a.private", "new/deep/b.private", "only/c.private", "out/a", "notes.md"
    )
    write(project, "env.py.swp", "迷路 1.private", "shared.private", "new/deep/map.txt", "added.private")
    git(project, "add", "--force", "added.private")
    assert submit().files.keys() == {"env.py", "shared.private", "new/deep/map.txt", "added.private"}


def test_a_repository_inside_the_folder_is_asked_too(project, submit):
    write(project, "vendor/sim.py", "vendor/notes.md")
    git(project / "vendor", "init")
    write(project, "vendor/.git/info/exclude", text="notes.md")
    assert submit().files.keys() == {"env.py", "vendor/sim.py"}


def test_a_folder_that_git_ignores_whole_goes_only_on_request(project, submit):
    git(project.parent, "init")
    write(project.parent, ".gitignore", text="project")
    write(project, ".env", "map.txt")
    sent = submit(command="--env-arg map=map.txt")
    assert sent.files.keys() == {"map.txt"} and "git ignores this whole folder" in sent.printed
    assert submit("--include .").files.keys() == {"env.py", "map.txt"}


@pytest.mark.parametrize("patterns", ["*\n!*/\n!*.py\n", "/*\n!/project\n*.txt\n"])
def test_a_list_of_what_git_keeps_is_followed(project, submit, patterns):
    git(project.parent, "init")
    write(project.parent, ".gitignore", text=patterns)
    write(project, "nets/a.py", "nets/notes.txt")
    assert submit().files.keys() == {"env.py", "nets/a.py"}


@pytest.mark.parametrize("patterns", ["*\n!*/\n!*.py", "nets/*\n!nets/a.py", "nets/**\n!nets/a.py"])
def test_so_is_such_a_list_without_a_repository(project, submit, patterns):
    write(project, ".gitignore", text=f"{patterns}\n.gitignore")
    write(project, "nets/a.py", "nets/notes.txt", ".git/HEAD")
    assert submit().files.keys() == {"env.py", "nets/a.py"}


def test_the_top_of_a_repository_that_ignores_all_but_a_few_files_goes(project, submit):
    git(project, "init")
    write(project, ".git/info/exclude", text="*\n!env.py\n")
    write(project, "notes.md")
    assert submit().files.keys() == {"env.py"}


def test_nothing_is_submitted_if_git_cannot_answer(project, submit, monkeypatch):
    write(project.parent, ".git", text="gitdir: gone")
    for path in (os.environ["PATH"], ""):
        monkeypatch.setenv("PATH", path)
        sent = submit()
        assert (sent.status, sent.files) == (2, None) and "git could not say what it ignores" in sent.printed


def test_credentials_and_links_to_the_outside_are_left_out_and_listed(project, submit, tmp_path, monkeypatch):
    secret = [".env", ".netrc", ".git-credentials", "id_rsa", "deep/.env.local", "prod.env", "tls/Server.KEY"]
    secret += [".pypirc", "secrets.yaml", "gcp-credentials.json", "hf_token.txt", "cluster-a"]
    kept = [".env.example", "id_rsa.pub", "secrets.py", "tokens.txt", "keys.json", "secret_room.txt"]
    write(project, *secret, *kept, ".kube/config", ".docker/config.json", ".config/gcloud/credentials.db")
    write(project, "deploy", text=KEY)
    write(project, "robot.json", text=f'{{"private_key": {KEY!r}}}')
    monkeypatch.setenv("KUBECONFIG", f"/nowhere:{project}/cluster-a")
    write(tmp_path, "outside/diary.txt")
    (project / "data").symlink_to(tmp_path / "outside")
    (project / "diary.txt").symlink_to("../../outside/diary.txt")
    sent = submit()
    assert sent.files.keys() == {"env.py", *kept}
    for name in (*secret, ".kube", ".docker", ".config/gcloud", "deploy", "robot.json"):
        assert f"  {name} (credentials)\n" in sent.printed
    for name in ("data", "diary.txt"):
        assert f"  {name} (a link to the outside)\n" in sent.printed


def test_copies_of_credentials_and_data_files_named_as_such_are_left_out(project, submit):
    secret = [
        ".env~",
        "#.env#",
        ".netrc.bak",
        ".netrc.bak~",
        ".netrc.2026-01-01",
        ".pypirc_old",
        "tls.key.orig",
    ]
    secret += [".secrets.yaml.swp", ".server.pem.swp", "kaggle.json.1", "secrets.tar.gz", "token (1).json"]
    secret += ["secrets.production.yaml", "secrets-eu.yml", "db_password.txt", "client_secret_12.apps.json"]
    secret += ["openai_key.txt", "wandb-key", "token.pickle", "gh_token_old.txt", "SECRET_KEY", "creds.json"]
    secret += ["db.password", "app.hf_token", "secret_prod.yaml", "client_secret7.json", "ann_accessKeys.csv"]
    kept = [
        "tokenizer.py",
        "token.py",
        "api_key.py",
        "secrets.py~",
        "tokenizer.json",
        "monkey.txt",
        "key.png",
    ]
    kept += ["map.txt.bak", "key_positions.csv", "door_key/map.txt", "secrets.yaml.example", "maze.env.json"]
    write(project, *secret, *kept, ".ssh.bak/config")
    sent = submit()
    assert sent.files.keys() == {"env.py", *kept}
    assert all(f"  {name} (credentials)\n" in sent.printed for name in (*secret, ".ssh.bak"))


def test_only_the_python_source_of_a_folder_of_secrets_goes(project, submit):
    code = ["lab/secrets/__init__.py", "lab/secrets/vault/client.py"]
    data = ["lab/secrets/db.txt", "lab/secrets/vault/prod.json"]
    write(project, *code, *data, "secrets/db.txt", "deploy/Credentials/aws/prod", "prod-secrets.old/a.bin")
    sent = submit()
    assert sent.files.keys() == {"env.py", *code}
    for name in (*data, "secrets", "deploy/Credentials", "prod-secrets.old"):
        assert f"  {name} (credentials)\n" in sent.printed
    sent = submit("--include secrets --include lab/secrets")
    assert sent.files.keys() == {"env.py", *code, *data, "secrets/db.txt"} and "db.txt" not in sent.printed


def test_code_that_only_speaks_of_keys_goes(project, submit):
    write(project, "scan.py", text=inspect.getsource(credentials))
    assert submit().files.keys() == {"env.py", "scan.py"}


def test_a_link_inside_the_folder_brings_only_what_goes_anyway(project, submit):
    write(project, "maps/a.txt", "maps/.env", "private/b.txt", ".ssh/config", text="x")
    write(project, ".rayignore", text="private")
    links = {"levels": "maps", "a": "maps/a.txt", "b": "private/b.txt", "c": "maps/.env", "d": ".ssh"}
    links |= {"maps/up": "..", "maps/here": ".", "dangling": "nothing", "circle": "circle"}
    for name, target in links.items():
        (project / name).symlink_to(target)
    sent = submit()
    assert sent.files.keys() == {"env.py", ".rayignore", "maps/a.txt", "levels/a.txt", "a"}
    assert sent.files["a"] == b"x" and "  b (a link to what is left out)" in sent.printed


def test_what_the_command_names_goes_along(project, submit, tmp_path):
    write(project, ".env", ".netrc", ".kube/config", "big/a.txt", "big/id_rsa")
    write(project, ".gitignore", text="big/")
    write(tmp_path, "outside/map.txt", "outside/.env")
    for name in ("data", "wandb", "runs"):
        (project / name).symlink_to(tmp_path / "outside")
    named = "--env-arg a=.env --env-arg=b=.kube/config --env-arg c=data --env-arg d=big --env-arg e=."
    sent = submit(command=f"{named} --track wandb --dir runs")
    assert sent.files.keys() == {"env.py", ".gitignore", ".env", ".kube/config", "data/map.txt"}
    assert "  data/.env (credentials)" in sent.printed and "  big (ignored)" in sent.printed
    assert "  .env" not in sent.printed
    included = submit("--include big --include .netrc").files.keys()
    assert included == {"env.py", ".gitignore", ".netrc", "big/a.txt"}


def test_environments_runs_the_token_and_what_a_list_names_are_left_out(project, submit, monkeypatch):
    kept = ["env.py", "data/map.txt", "config.toml", "runs/a/config.toml", "b.log", "data/deep/kept.log"]
    write(project, *kept, ".venv/pyvenv.cfg", "py311/pyvenv.cfg", "py311/lib/a.py", "__pycache__/a.pyc")
    write(project, "runs/a/status.json", "runs/a/lock", "data/a.log", "big/a", "pass", ".ray/auth_token")
    write(project, "data/.gitignore", text="*.log")
    write(project, "data/deep/.gitignore", text="!kept.log")
    write(project, ".rayignore", text="big")
    monkeypatch.setenv("RAY_AUTH_TOKEN_PATH", str(project / "pass"))
    sent = submit(command="--config runs/a/config.toml --env-arg a=pass")
    assert sent.files.keys() == {*kept, "data/.gitignore", "data/deep/.gitignore", ".rayignore"}


def test_too_large_an_upload_names_what_is_large(project, submit):
    write(project, "videos/a.mp4")
    os.truncate(project / "videos/a.mp4", 101 * 2**20)
    sent = submit()
    assert (sent.status, sent.files) == (2, None)
    assert all(words in sent.printed for words in ("100 MiB", "videos (101 MiB)", ".rayignore"))


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
@pytest.mark.parametrize(
    ("flags", "variable"),
    [
        ("--env-arg api_key=hunter2", None),
        ("'--eval-env-arg=password=a b,hunter2'", None),
        ("--env-arg db=postgresql://ann:hunter2@db/sales", None),
        ("""--env-arg 'options={"token": "hunter2"}'""", None),
        ("""--wrapper 'lab:Signed(token="hunter2")'""", None),
        ("--dir s3://ann:hunter2@bucket/a", None),
        ("--env-secret login=hunter2", None),
        ("--env-secret login=LAB_LOGIN", "hunter2"),
        ("--env_secret=login=LAB_LOGIN", "hunter2"),
        ("--config lab.toml", "hunter2"),
    ],
)
def test_a_secret_reaches_the_job_and_stands_nowhere(project, submit, tmp_path, monkeypatch, flags, variable):
    write(project, "lab.toml", text='env_secrets = { login = "LAB_LOGIN" }')
    monkeypatch.setenv("LAB_LOGIN", "hunter2")
    sent = submit(command=f"--dir /runs/a {flags}")
    assert "hunter2" not in f"{sent.printed} {json.dumps(sent.request)} {sent.files}"

    (tmp_path / "node").mkdir()
    monkeypatch.chdir(tmp_path / "node")
    for name, content in sent.files.items():
        (tmp_path / "node" / name).write_bytes(content)
    monkeypatch.delenv("LAB_LOGIN")
    monkeypatch.setattr(os, "environ", {**os.environ, **sent.request["runtime_env"]["env_vars"]})
    _, _, _, module, *words = shlex.split(sent.request["entrypoint"])
    monkeypatch.setattr(sys, "argv", [module, *words])
    monkeypatch.setattr(cli, "console", lambda: (sys.argv[6:], os.environ.get("LAB_LOGIN")))
    with pytest.raises(SystemExit) as ended:
        runpy.run_module(module, run_name="__main__")
    assert ended.value.code == (shlex.split(flags), variable)


def test_a_command_without_secrets_goes_as_it_is(submit):
    flags = "--dir /runs/a --env-arg max_tokens=5 --env-arg key_position=3"
    assert submit(command=flags).request["entrypoint"] == f"python -P -m covey train ppo CartPole-v1 {flags}"


@pytest.mark.parametrize(
    ("flags", "folder"),
    [
        ("", "~/covey-jobs/{job}"),
        ("--dir=runs/a", "~/covey-jobs/{job}/runs/a"),
        ("--config relative.toml", "~/covey-jobs/{job}/b"),
        ("--config relative.toml --dir /runs/c", "/runs/c"),
        ("--config lasting.toml", None),
        ("--config /only/on/the/cluster.toml", None),
    ],
)
def test_a_run_is_kept_out_of_the_folder_that_ray_deletes(project, submit, flags, folder):
    write(project, "relative.toml", text='dir = "b"')
    write(project, "lasting.toml", text='dir = "s3://bucket/b"')
    request = submit(command=flags).request
    words = shlex.split(request["entrypoint"])
    assert (words[-1] if "--dir" in words else None) == (
        folder and folder.format(job=request["submission_id"])
    )
