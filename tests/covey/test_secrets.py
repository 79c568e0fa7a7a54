"""Secrets in env arguments and URIs reach the env, and nothing else."""

import json
import logging
import shutil
import string
import threading
from argparse import Namespace
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.classic_control import CartPoleEnv
from hypothesis import given
from hypothesis import strategies as st

import covey
from covey.actors.envs.arguments import store_arguments
from covey.common import secrets
from covey.common.locations import without_password
from covey.common.secrets import HIDDEN, redacted, secrets_in
from covey.extend import Observer
from tests.release.measures import FORMAT_2, SECRETS

KEY, PASSWORD = "k3y-of-the-api", "pa55-of-the-db"
ARGS = {"api_key": KEY, "database": f"postgresql://ann:{PASSWORD}@db/sales", "max_tokens": 5}
SMALL = {"envs_per_actor": 2, "rollout_steps": 16, "epochs": 1, "minibatch_size": 32, "anneal_steps": 256}
SMALL |= {"eval_every": 64, "eval_episodes": 1, "seed": 1}


class Client(CartPoleEnv):
    """Keeps its secrets as people do, and lets them slip."""

    def __init__(self, api_key, database, max_tokens=0, fails_at=None, logs_requests=True):
        super().__init__()
        assert type(api_key) is str and api_key.startswith("k3y") and "pa55" in database
        self.api_key, self.headers = api_key, {"Authorization": f"Key {api_key}".encode()}
        self.password = database.partition("ann:")[2].partition("@")[0]
        self.calls, self.fails_at, self.logs_requests = 0, fails_at, logs_requests

    def step(self, action):
        self.calls += 1
        request = f"/step?key={self.api_key}&n={self.calls}"
        if self.logs_requests:
            self.requests = [request, request + "." * 300]
        if self.fails_at and self.calls >= self.fails_at:
            raise ConnectionError(f"{request} was refused for {self.password}")
        return *super().step(action)[:4], {"request": request}


class Signed(gym.Wrapper):
    def __init__(self, env, token):
        super().__init__(env)
        self.token = token


@dataclass
class Options:
    api_key: str
    size: int = 1


class Hoarder(CartPoleEnv):
    """Makes new copies of what it is given at every step, so that a checkpoint would have them."""

    def __init__(self, options=None, form=str.encode):
        super().__init__()
        self.key = options["api_key"] if isinstance(options, dict) else getattr(options, "api_key", "")
        self.form, self.kept, self.calls = form, form(self.key), 0

    def step(self, action):
        self.calls += 1
        self.last = self.form(f"{self.key} {self.calls}")
        return super().step(action)


class Keyed(gym.Wrapper):
    def __init__(self, env, size, api_key=None, headers=()):
        super().__init__(env)
        self.given, self.calls = [api_key, headers], 0

    def step(self, action):
        self.calls += 1
        self.last = f"{self.given} {self.calls}"
        return super().step(action)


class Takes(CartPoleEnv):
    def __init__(self, secret=None, table=None):
        super().__init__()
        assert secret is None or type(secret) is str


class Account(CartPoleEnv):
    def __init__(self, api_key=None, password=None):
        super().__init__()
        self.api_key, self.password, self.session = api_key, password, None

    def login(self, **given):
        self.session = given

    def step(self, action):
        self.request = {"password": self.password}
        return super().step(action)


class Everything(Observer):
    def __init__(self):
        self.seen = []
        self.on_start = self.on_report = self.on_finish = self.seen.append


@pytest.fixture(autouse=True)
def no_secrets_are_known(monkeypatch):
    monkeypatch.setattr(secrets, "_known", {})


def assert_clean(folder, *texts, hidden=(KEY, PASSWORD)):
    files = [path for path in Path(folder).rglob("*") if path.is_file()]
    assert files
    for secret in hidden:
        assert [path for path in files if secret.encode() in path.read_bytes()] == []
        assert secret not in str(texts)


@pytest.mark.parametrize(
    ("name", "value", "stored"),
    [
        ("api_key", "abc", HIDDEN),
        ("openaiApiKey", "abcdef", HIDDEN),
        ("AWS_SECRET_ACCESS_KEY", "a/b+c/d", HIDDEN),
        ("db_password", 123456, HIDDEN),
        ("token", b"abcdef", HIDDEN),
        ("weather_key", "9f8e7d6c5b4a39281706f5e4", HIDDEN),
        ("first", "sk-proj-AbCdEfGh1234567890abcdef", HIDDEN),
        ("auth", ("ann", "hunter2"), ("ann", HIDDEN)),
        ("config", {"size": 3, "client": {"secret": "abcd"}}, {"size": 3, "client": {"secret": HIDDEN}}),
        ("headers", {"X-Api-Key": "abcd", "Accept": "*"}, {"X-Api-Key": HIDDEN, "Accept": "*"}),
        ("urls", ["redis://:p@ss@host:6379/0"], [f"redis://:{HIDDEN}@host:6379/0"]),
        ("url", "https://h/a?size=3&access_token=abcd&b=c", f"https://h/a?size=3&access_token={HIDDEN}&b=c"),
        ("dsn", "host=db password=abcd user=ann", f"host=db password={HIDDEN} user=ann"),
        ("odbc", "Server=db;Pwd=ab;Uid=ann", f"Server=db;Pwd={HIDDEN};Uid=ann"),
        ("body", '{"size": 3, "api_key": "a b"}', f'{{"size": 3, "api_key": "{HIDDEN}"}}'),
        ("raw", f"redis://:{KEY}@host".encode(), f"redis://:{HIDDEN}@host".encode()),
        ("weights", {f"redis://:{KEY}@host": 1}, {f"redis://:{HIDDEN}@host": 1}),
        ("headers", [("X-Api-Key", "abcd"), ("Accept", "*")], [("X-Api-Key", HIDDEN), ("Accept", "*")]),
        ("api_keys", {"openai": "abcd"}, {"openai": HIDDEN}),
        ("credentials", {"user": "anna", "pw": "abcd"}, {"user": "anna", "pw": HIDDEN}),
        ("cookies", {"session": "abcd"}, {"session": HIDDEN}),
        ("secrets", {"shop": ["abcd"]}, {"shop": [HIDDEN]}),
        ("api_tokens", ["abcd", "efgh"], [HIDDEN, HIDDEN]),
        ("api_key_prod", "abcd", HIDDEN),
        ("api_key_of_shop", KEY, HIDDEN),
        ("shop_token", KEY, HIDDEN),
        ("shop_pass", "hunter2", HIDDEN),
        ("db_pass", "swordfish", HIDDEN),
        ("argv", ["--password", "abcd", "--size", "3"], ["--password", HIDDEN, "--size", "3"]),
    ],
)
def test_a_secret_is_hidden_and_the_rest_stays(name, value, stored):
    assert redacted(value, name) == stored == redacted(stored, name)


@pytest.mark.parametrize(
    "text",
    [
        "X-Api-Key: {}",
        "Accept: *\nAuthorization: Token {}",
        "Token {}",
        "bearer {}",
        "ann:{}@tcp(db:3306)/sales",
        "Server=db;Pwd={{{}}};Uid=ann",
        "ann/{}@db",
        "jdbc:oracle:thin:ann/{}@db:1521/sales",
        "postgresql://ann:123/{}@db/sales",
        "postgresql://ann:p@ss/{}@db/sales",
        "https://Zq7x9{}@db/sales",
        "sim --password {} --size 3",
        "Signed(api_keys=['{}'])",
    ],
)
def test_a_secret_within_a_text_is_hidden(text):
    stored = redacted(text.format(KEY), "setup")
    assert KEY not in stored and stored.startswith(text[:4]) and redacted(stored, "setup") == stored


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_tokens", 5),
        ("key_position", "top-left"),
        ("key", "image"),
        ("obs_key", "achieved_goal"),
        ("secret", 7),
        ("token", "X"),
        ("pad_token", "<pad>"),
        ("secret_word", "apple"),
        ("password_file", "/run/secrets/db"),
        ("password_length", 1_000),
        ("allow_pass", "always"),
        ("compass", "north"),
        ("use_auth", True),
        ("url", "https://host:8080/users/ann@corp?page=2"),
        ("url", "ssh://build-agent2@host/maps"),
        ("model", "hf_models/a-long-name-of-a-model-in-a-folder"),
        ("model", "meta/Llama-2-7b@main"),
        ("goal_token", "blue"),
        ("player_token", "player1"),
        ("tokens", {"goal": "red_piece"}),
        ("obs_key", "camera0_rgb_84x84_normalized"),
        ("data_key", "9f8e7d6c5b4a39281706f5e4"),
        ("layout_key", "warehouse/aisles_2024_version_12"),
        ("n_pass", 1_000),
        ("render_pass", "shadow"),
        ("auth", "none"),
        ("title", "Basic 20x20-maze"),
        ("title", "Basic GridMaze"),
        ("columns", ["token", "position"]),
        ("prompt", "Guess the password: it has four letters"),
    ],
)
def test_what_only_sounds_like_a_secret_stays(name, value):
    assert redacted(value, name) == value


@given(
    st.text(string.ascii_letters + string.digits + "!$%*+-._~@:", min_size=1), st.sampled_from(["s3", "x"])
)
def test_any_password_leaves_a_uri(password, scheme):
    uri = f"{scheme}://ann:{password}@host/a?region=eu&sig=abcdef"
    assert secrets_in(uri) == [password, "abcdef"]
    assert without_password(uri) == f"{scheme}://host/a?region=eu"


@pytest.mark.parametrize("inline", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_no_file_log_or_observer_gets_a_secret(fresh, tmp_path, capfd, inline):
    observer, wrapper = Everything(), f"{__file__}:Signed(token='{KEY}')"
    settings = fresh(**SMALL, inline=inline, tensorboard=True, progress=True, info_metrics=["request"])
    result = covey.train(
        "ppo", Client, env_args=ARGS, wrappers=[wrapper], steps=128, observers=[observer], **settings
    )
    again = {"env_args": ARGS, "wrappers": [wrapper]}
    covey.export(result.dir, tmp_path / "a.safetensors")
    covey.record(result.dir, tmp_path / "a.parquet", episodes=2, **again)
    covey.fit("ppo", tmp_path / "a.parquet", dir=tmp_path / "fit", epochs=1, clone_epochs=1)
    assert f"key={HIDDEN}" in str(observer.seen)
    assert_clean(tmp_path, observer.seen, capfd.readouterr())
    assert observer.seen[0].config["env_args"] == {
        "api_key": HIDDEN,
        "database": f"postgresql://ann:{HIDDEN}@db/sales",
        "max_tokens": 5,
    }
    with pytest.raises(covey.ConfigError, match=r"Signed.*takes a secret"):
        covey.evaluate(result.dir, env_args=ARGS)


@pytest.mark.parametrize(
    ("options", "form"),
    [
        (Options(KEY), str),
        (Namespace(api_key=KEY), lambda text: bytearray(text.encode())),
        (OrderedDict(api_key=KEY), np.bytes_),
        ({"api_key": KEY}, lambda text: np.array([text.encode()])),
        ({"api_key": KEY}, lambda text: np.frombuffer(text.encode(), np.uint8).copy()),
    ],
)
def test_a_secret_in_any_object_stays_out_of_the_envs_state(train, options, form):
    assert_clean(train("ppo", Hoarder, env_args={"options": options, "form": form}, steps=64, **SMALL).dir)


@pytest.mark.parametrize(
    "call", [f"(3, '{KEY}')", f"(3, api_key=['{KEY}'])", f"(3, None, [('Token', '{KEY}')])"]
)
def test_any_argument_of_a_wrapper_can_be_one(train, call):
    wrappers = [f"{__file__}:Keyed{call}"]
    half = train("ppo", "CartPole-v1", wrappers=wrappers, steps=64, **SMALL)
    assert covey.resume(half.dir, steps=128, wrappers=wrappers).exact
    assert_clean(half.dir)


def test_a_number_stays_out_of_the_envs_state(train):
    args = {"password": 83920174}
    result = train("ppo", Account, env_args=args, steps=64, **SMALL)
    assert_clean(result.dir, hidden=["83920174"])
    secrets._known.clear()
    assert covey.resume(result.dir, env_args=args, steps=128).exact


@pytest.mark.parametrize("inline", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_secret_that_the_loop_gives_comes_back_as_the_env_argument_of_its_name(fresh, inline):
    settings = fresh(**SMALL, inline=inline)
    with covey.start("ppo", Account, env_args={"api_key": "k3y-that-ran-out"}, **settings) as run:
        next(iter(run))
        run.set_env_attr("api_key", KEY)
        run.call_envs("login", header=f"Key {KEY}")
        next(iter(run))
    assert_clean(run.dir, hidden=[KEY])
    secrets._known.clear()
    with covey.start(env_args={"api_key": KEY}, dir=run.dir, resume=True) as run:
        assert run.call_envs("session")[0] == {"header": f"Key {KEY}"}
        assert run.call_envs("api_key")[0] == KEY
    assert run.result.exact


def test_a_resume_asks_for_a_secret_that_only_the_loop_gave(fresh):
    with covey.start("ppo", Account, **fresh(**SMALL)) as run:
        run.call_envs("login", user="ann", db_password=PASSWORD)
        next(iter(run))
    secrets._known.clear()
    with covey.start(dir=run.dir, resume=True) as run:
        assert run.call_envs("session")[0] is None
    assert not run.result.exact
    assert "gave 'login' a secret, which is never stored" in Path(run.dir, "experiment.log").read_text()
    assert_clean(run.dir)


def test_what_was_hidden_is_said_once_and_can_be_marked_as_plain(train):
    hidden = train("ppo", Takes, env_args={"secret": "north"}, steps=64, **SMALL)
    covey.resume(hidden.dir, steps=128, env_args={"secret": "north"})
    assert Path(hidden.dir, "experiment.log").read_text().count("evaluate: secret. If one is no secret") == 1
    runs = [train("ppo", Takes, env_args={"secret": {"$plain": way}}, steps=64, **SMALL).dir for way in "ab"]
    assert len(covey.compare(*runs).groups) == 2
    run = train("ppo", Takes, env_args={"secret": {"$plain": "south"}}, steps=64, **SMALL).dir
    assert covey.resume(run, steps=128).exact and covey.evaluate(run, episodes=1).episodes == 1
    assert "south" in Path(run, "config.toml").read_text() and "south" not in secrets._known


def test_a_secret_of_the_evaluation_is_asked_for_by_its_own_flag(train, command, monkeypatch):
    run = train("ppo", f"{__file__}:Takes", eval_env_args={"secret": KEY}, steps=64, **SMALL).dir
    status, output = command(f"resume {run} --steps 128")
    flag = """--eval-env-arg 'secret={"$env": "SECRET"}'"""
    assert status == 2 and flag in output and "--env-secret" not in output
    monkeypatch.setenv("SECRET", KEY)
    assert command(f"resume {run} --steps 128 {flag}")[0] == 0
    assert_clean(run)


@pytest.mark.parametrize(
    "make",
    [
        lambda n: np.arange(10_000) == 5_000 + n,
        lambda n: Options(KEY, n),
        lambda n: Namespace(lock=threading.Lock(), maps=[np.eye(2) * n]),
        lambda n: OrderedDict(sizes={n, 7}),
        lambda n: gym.spaces.Discrete(n),
        lambda n: Path("maps") / str(n),
    ],
)
def test_an_argument_that_cannot_be_stored_counts_by_its_content(make):
    first, again, other = (store_arguments({"table": [make(n)]}) for n in (1, 1, 2))
    assert first == again == store_arguments(first) != other


def test_the_digest_tells_nothing_of_a_secret():
    assert store_arguments({"options": Options(KEY)}) == store_arguments({"options": Options(PASSWORD)})


def test_another_array_is_another_run(train):
    runs = [train("ppo", Takes, env_args={"table": np.full(3, n)}, steps=64, **SMALL).dir for n in (1, 2)]
    assert len(covey.compare(*runs).groups) == 2
    exact = [covey.resume(run, steps=128, env_args={"table": np.full(3, 1)}).exact for run in runs]
    assert exact == [True, False]


def test_an_error_of_the_env_does_not_give_one_away(command, tmp_path):
    flags = " ".join(f"--env-arg {key}={value}" for key, value in ARGS.items())
    status, output = command(f"train ppo {__file__}:Client {flags} --env-arg fails_at=1 --inline --dir run")
    assert status == 1 and f"refused for {HIDDEN}" in output
    assert f"refused for {HIDDEN}" in Path("run/experiment.log").read_text()
    status, refusal = command(f"train ppo {__file__}:Client {flags} --env-arg api_key=wrong-{KEY} --inline")
    assert status == 2
    assert_clean(tmp_path, output, refusal)


def test_a_secret_that_was_given_directly_is_asked_for_again(train, command, monkeypatch):
    whole = train("ppo", Client, env_args=ARGS, steps=256, **SMALL)
    half = train("ppo", Client, env_args=ARGS, steps=128, **SMALL)
    secrets._known.clear()
    for words in ("resume {} --steps 256", "eval {}", "verify {}"):
        status, output = command(words.format(half.dir))
        assert status == 2 and "--env-secret api_key=API_KEY" in output
    monkeypatch.setenv("SALES", ARGS["database"])
    status, output = command(
        f"resume {half.dir} --steps 256 --env-arg api_key={KEY} --env-secret database=SALES"
    )
    assert status == 0, output
    status = covey.status(half.dir)
    assert (status["weights_sha256"], status["inexact_because"]) == (whole.weights_sha256, [])
    assert_clean(half.dir, output)


def test_a_variable_is_stored_by_name_and_may_change(train, command, monkeypatch, tmp_path):
    monkeypatch.setenv("KEY", KEY)
    monkeypatch.setenv("SALES", ARGS["database"])
    (tmp_path / "plan.toml").write_text('[env_secrets]\ndatabase = "SALES"\n')
    settings = SMALL | {"config": "plan.toml", "env_secrets": {"api_key": "KEY"}}
    settings |= {"env_args": {"logs_requests": False}}
    whole, half = (train("ppo", Client, steps=steps, **settings) for steps in (256, 128))
    assert "SALES" in Path(half.dir, "config.toml").read_text()
    secrets._known.clear()
    monkeypatch.setenv("KEY", "k3y-that-is-new-and-longer")
    resumed = covey.resume(half.dir, steps=256)
    assert (resumed.weights_sha256, resumed.exact) == (whole.weights_sha256, True)
    assert command(f"record {half.dir} a.parquet --episodes 1")[0] == 0
    assert command("fit ppo a.parquet --dir fit --epochs 1 --clone-epochs 1")[0] == 0
    assert command("eval fit --episodes 1")[0] == 0
    assert_clean(tmp_path)
    monkeypatch.delenv("KEY")
    status, output = command(f"eval {half.dir}")
    assert status == 2 and "variable KEY, which is not set" in output


def test_a_run_of_the_release_opens_and_passes_none_on(command, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(FORMAT_2)
    shutil.copytree(FORMAT_2 / "secrets", "old")
    shutil.copytree(FORMAT_2 / "secrets", "resumed")
    kept = {path: path.read_bytes() for path in Path("resumed").rglob("*") if path.is_file()}
    lines = [
        "eval old --episodes 1",
        "export old new/a.safetensors",
        "record old new/a.parquet --episodes 1",
        f"fit ppo {FORMAT_2}/secrets.parquet --dir new/fit --epochs 1 --clone-epochs 1",
        "train --init-from old --dir new/further --steps 16 --inline",
        "train --config old/config.toml --dir new/again --steps 16",
        "resume resumed",
    ]
    Path("new").mkdir()
    outcomes = [command(f"{line} --trust") for line in lines] + [command("status old --json")]
    assert [status for status, _ in outcomes] == [0] * 8, outcomes
    assert not any("env_args" in reason for reason in covey.status("resumed")["inexact_because"])
    for path, data in kept.items():
        if path.exists() and path.read_bytes() == data:
            path.unlink()
    shutil.rmtree("old")
    assert_clean(tmp_path, outcomes, hidden=SECRETS.values())


@pytest.mark.parametrize("value", ["", "$KEY", KEY, "k3y_of_the_api"])
def test_a_secret_in_the_place_of_its_variable_is_not_shown(command, value):
    status, output = command(f"check {__file__}:Client --env-secret api_key={value}")
    assert status == 2 and "environment variable" in output and "k3y" not in output


def test_a_users_own_log_handler_gets_none_either(caplog):
    secrets.keep_secret("api_key", [KEY])
    logging.getLogger("covey").warning("Lost %s.", KEY, exc_info=ValueError(json.dumps({"key": KEY})))
    assert KEY not in caplog.text and caplog.text.count(HIDDEN) == 2


@pytest.mark.parametrize(
    ("words", "sentence"),
    [
        ("--opponent ''", "opponent = [''] will not do: it must not be empty."),
        ("--env-arg name=caf\udce9", "--env-arg 'name' is not UTF-8 text."),
    ],
)
def test_a_bad_argument_gets_one_clear_sentence(command, words, sentence):
    status, output = command(f"train ppo CartPole-v1 {words}")
    assert status == 2 and output.startswith(f"Error: {sentence}") and output.count("\n") == 1
