"""Covey on a real cluster: a head without CPUs, and two nodes with three each."""

import json
import re
import shutil
import signal
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

import covey
from covey.cluster.planning.run_config import ON_RAY, RunConfig
from covey.common.settings import having
from covey.common.settings.config_file import read_config
from tests.cluster.hosting.loopback_cluster import LoopbackCluster
from tests.helpers import FULL, FULL_DQN, QUIET, finish, flags, hash_of_a, launch, status_once, wait_until

SLOW = pytest.mark.slow
ENDLESS = ["--steps", "1e9", "--no-compile", "--anneal-steps", "1e6", "--eval-every", 0, "--no-tensorboard"]

PROJECT = {
    "maze.py": """
import importlib.metadata, os, time
from gymnasium.envs.classic_control import CartPoleEnv
import covey
from walls import BONUS

class Maze(CartPoleEnv):
    def __init__(self, pause=0.0):
        super().__init__()
        self.pause = pause
        print("made with", covey.__file__, importlib.metadata.distribution("covey").locate_file(""))
        print("a hashes to", hash("a"))

    def step(self, action):
        observation, reward, *rest = super().step(action)
        time.sleep(self.pause)
        return observation, reward + BONUS, *rest
""",
    "walls.py": "BONUS = 0.5",
    "net.py": """
def make(shape):
    from parts.layers import dense  # The driver never gets here.
    return dense(shape[0])
""",
    "parts/__init__.py": "",
    "parts/layers.py": "import torch\ndense = lambda size: torch.nn.Linear(size, 16)",
    "mine.py": "import covey\nclass Mine(covey.DQN):\n    pass",
}
OWN = FULL_DQN | {"algorithm": "mine.py:Mine", "env": "maze.py:Maze", "network": "net.py:make"}


@pytest.fixture(scope="module")
def cluster():
    with closing(LoopbackCluster()) as cluster:
        cluster.start(workers=2, cpus=3)
        yield cluster


@pytest.fixture
def command(cluster, tmp_path):
    """Starts `covey ...` on a node of the cluster. Its `log` grows as it runs."""
    with ExitStack() as stack:

        def start(*words, cwd=tmp_path, **variables):
            log = tmp_path / f"{len(list(tmp_path.glob('*.out')))}.out"
            with log.open("w") as file:
                process = launch(
                    "-m", "covey", *words, cwd=cwd, env=cluster.environment | variables, stdout=file
                )
            stack.callback(process.wait, 30)
            stack.callback(process.kill)
            process.log = log
            return process

        yield start


def ended(process, status=0):
    finish(process)
    output = process.log.read_text()
    assert process.returncode == status, output
    return output


def said(process, pattern):
    def look():
        has_ended, found = process.poll() is not None, re.search(pattern, process.log.read_text())
        assert found or not has_ended, process.log.read_text()
        return found

    return wait_until(look)


def stopped(process):
    process.send_signal(signal.SIGTERM)
    return ended(process, 128 + signal.SIGTERM)


def write_project(folder):
    for name, text in PROJECT.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def local_twin(command, folder, inline, **options):
    """The hash of a run on this machine from the same config.toml, and of as many steps."""
    twin, steps = f"{folder}-twin", covey.status(folder)["steps"]
    config = ["--config", folder / "config.toml", "--address", "local"]
    if inline:  # Which takes no address.
        (folder / "twin.toml").write_text(re.sub(r"(?m)^address = .*", "", config[1].read_text()))
        config = ["--config", folder / "twin.toml", "--inline"]
    ended(command("train", *config, "--steps", steps, "--dir", twin, **options))
    return covey.status(twin)["weights_sha256"]


def inline_twin(folder):
    settings = read_config(folder / "config.toml") | QUIET | {"steps": covey.status(folder)["steps"]}
    kept = {name: value for name, value in settings.items() if name not in having(RunConfig, ON_RAY)}
    return covey.train(**kept | {"inline": True}, dir=f"{folder}-inline").weights_sha256


def nodes_by_role(status):
    roles = {worker["role"] for worker in status["workers"]}
    return {role: {w["node"] for w in status["workers"] if w["role"] == role} for role in roles}


def whole_again(folder, before, lost):
    def is_whole(status):
        workers = status.get("workers", [])
        return len(workers) == len(before["workers"]) and not any(worker in workers for worker in lost)

    return status_once(folder, is_whole)


@pytest.mark.parametrize("inline", [True, pytest.param(False, marks=SLOW)], ids=["inline twin", "Ray twin"])
def test_a_run_over_two_nodes_has_the_local_hash_though_a_node_and_the_users_files_go(
    cluster, command, tmp_path, inline
):
    folder, project = tmp_path / "run", write_project(tmp_path / "project")
    settings = [*flags(OWN), *ENDLESS, "--checkpoint-every", 1_000, "--dir", folder]
    process = command("train", *settings, "--actors", 3, "--address", cluster.address, cwd=project)
    said(process, "made with.*py_modules_files")
    before = status_once(folder, lambda status: status["checkpoints"] and status["workers"])
    spread = nodes_by_role(before)
    assert len(spread["actor"]) == 2
    assert spread["shard"] == spread["actor"] > spread["learner"]
    assert cluster.nodes[0] not in map(cluster.node_of, before["workers"])

    for file in [*project.rglob("*.py"), *project.rglob("*.pyc")]:
        file.unlink()
    doomed = [worker for worker in before["workers"] if worker["node"] in spread["learner"]]
    cluster.remove(cluster.node_of(doomed[0]))
    said(process, "step.* the envs, until there is room for 3")
    joined = cluster.add(cpus=3)
    after = whole_again(folder, before, doomed)
    assert joined in map(cluster.node_of, after["workers"])
    status_once(folder, lambda status: status["steps"] > after["steps"] + 500)
    output = stopped(process)

    status = covey.status(folder)
    assert status["exact"]
    assert status["recoveries"] == 1
    assert status["weights_sha256"] == local_twin(command, folder, inline, cwd=write_project(project))
    assert set(re.findall(r"\[actor \d\] a hashes to (\S+)", output)) == {str(hash_of_a(0))}
    assert cluster.token not in output
    assert not any(cluster.token.encode() in file.read_bytes() for file in folder.glob("*.*"))


@SLOW
@pytest.mark.parametrize("algorithm", ["dqn", "ppo"])
def test_an_async_run_outlives_a_node_while_another_joins(cluster, command, tmp_path, algorithm):
    folder = tmp_path / "run"
    settings = [*flags(FULL[algorithm]), *ENDLESS, "--schedule", "async", "--checkpoint-every", 2_000]
    process = command("train", *settings, "--address", cluster.address, "--dir", folder)
    before = status_once(folder, lambda status: status["checkpoints"] and status["workers"])
    [learners_node] = nodes_by_role(before)["learner"]
    doomed = [worker for worker in before["workers"] if worker["node"] != learners_node]
    assert {worker["role"] for worker in doomed} == nodes_by_role(before).keys() - {"learner"}

    cluster.remove(cluster.node_of(doomed[0]))
    cluster.add(cpus=3)
    after = whole_again(folder, before, doomed)
    status_once(folder, lambda status: status["updates"] > after["updates"] + 50)
    output = stopped(process)
    assert [w for w in before["workers"] if w not in after["workers"]] == doomed
    assert "while the rest go on" in output
    assert "Rolling back" not in output
    assert covey.status(folder)["recoveries"] >= len(doomed)


def actors_in(status):
    return [worker for worker in status["workers"] if worker["role"] == "actor"]


def running_with(folder, count, after=0):
    """The status once that many processes have stepped the envs beyond `after`."""
    steps = status_once(folder, lambda status: len(actors_in(status)) == count)["steps"]
    return status_once(folder, lambda status: status["steps"] > max(after, steps) + 300)


@SLOW
def test_a_run_goes_from_three_nodes_to_one_and_back_to_the_local_hash(cluster, command, tmp_path):
    folder, _ = tmp_path / "run", cluster.add(cpus=3)
    settings = [*flags(FULL_DQN), *ENDLESS, "--no-native-envs", "--checkpoint-every", 1_000, "--dir", folder]
    process = command("train", *settings, "--processes", 6, "--address", cluster.address)
    before = running_with(folder, 6, after=1_000)
    assert len(nodes_by_role(before)["actor"]) == 3
    for node in cluster.nodes[2:]:
        cluster.remove(node)
    alone = running_with(folder, 2, before["steps"])
    assert len({worker["node"] for worker in alone["workers"]}) == 1
    _, third = cluster.add(cpus=3), cluster.add(cpus=3)
    try:
        assert len(nodes_by_role(running_with(folder, 6))["actor"]) == 3
        output = stopped(process)
    finally:
        cluster.retire(third)
    status = covey.status(folder)
    assert (status["exact"], status["recoveries"], output.count("Rolling back")) == (True, 1, 1), output
    assert status["weights_sha256"] == inline_twin(folder)


@SLOW
def test_learners_on_three_nodes_go_on_with_one_fewer_to_the_local_hash(cluster, command, tmp_path):
    folder, cards = tmp_path / "run", [cluster.add(cpus=0, card=1) for _ in range(3)]
    asked = ["--learners", 4, "--learner-cpus", 0, "--learner-resources", "card=1", "--checkpoint-every", 500]
    process = command(
        "train", *flags(FULL_DQN), *ENDLESS, *asked, "--address", cluster.address, "--dir", folder
    )

    def learning_on(count, after):
        def is_so(status):
            return status["steps"] > after and len(nodes_by_role(status).get("learner", ())) == count

        return status_once(folder, is_so)["steps"]

    try:
        steps = learning_on(3, after=1_000)
        cluster.remove(cards.pop())
        learning_on(2, after=steps + 1_000)
        output = stopped(process)
    finally:
        for node in cards:
            cluster.retire(node)
    status = covey.status(folder)
    assert (status["exact"], status["recoveries"]) == (True, 1), output
    assert status["weights_sha256"] == inline_twin(folder)


@SLOW
def test_a_node_that_is_drained_hands_its_envs_over_without_a_rollback(cluster, command, tmp_path):
    folder, doomed = tmp_path / "run", cluster.add(cpus=3)
    settings = [*flags(FULL["ppo"]), *ENDLESS, "--no-native-envs", "--processes", 6, "--dir", folder]
    process = command("train", *settings, "--address", cluster.address)
    try:
        worker = next(one for one in actors_in(running_with(folder, 6)) if cluster.node_of(one) is doomed)
        listed = cluster.ask("/api/v0/nodes")["data"]["result"]["result"]
        [node] = [one["node_id"] for one in listed if one["node_id"].startswith(worker["node"][-8:])]
        why = ["--reason", "DRAIN_NODE_REASON_PREEMPTION", "--reason-message", "a test"]
        cluster.ray("drain-node", "--address", cluster.address, "--node-id", node, *why)
        assert worker["node"] not in nodes_by_role(running_with(folder, 5))["actor"]
        output = stopped(process)
    finally:
        cluster.retire(doomed)
    assert "since a node is being drained" in output and "Rolling back" not in output
    assert (covey.status(folder)["exact"], covey.status(folder)["recoveries"]) == (True, 0)
    assert covey.status(folder)["weights_sha256"] == inline_twin(folder)


@SLOW
def test_a_run_starts_with_min_processes_waits_for_them_and_heeds_a_stop(cluster, command, tmp_path):
    folder, third = tmp_path / "run", cluster.add(cpus=1)
    asked = ["--no-native-envs", "--processes", 8, "--min-processes", 6, "--address", cluster.address]
    process = command(
        "train", *flags(FULL["ppo"]), *ENDLESS, *asked, "--checkpoint-every", 500, "--dir", folder
    )
    try:
        running_with(folder, 6, after=1_000)
    finally:
        cluster.retire(third)
    said(process, "The run waits for room for its workers. The run needs 7 CPUs")
    process.send_signal(signal.SIGTERM)
    assert process.wait(60) == 128 + signal.SIGTERM
    assert covey.status(folder)["state"] == "stopped" and covey.status(folder)["checkpoints"]


@SLOW
def test_a_run_says_what_it_waits_for_when_a_node_takes_the_only_room(cluster, command, tmp_path):
    folder, licensed = tmp_path / "run", cluster.add(cpus=1, simulator=1)
    asked = ["--actor-resources", "simulator=1", "--address", cluster.address]
    process = command("train", "ppo", "CartPole-v1", *ENDLESS, *asked, "--dir", folder)
    before = status_once(folder, lambda status: status["steps"] and status["workers"])
    cluster.remove(licensed)
    said(process, "The run waits for room for its workers. The run needs 1 of 'simulator'")
    licensed = cluster.add(cpus=1, simulator=1)
    try:
        after = whole_again(folder, before, [w for w in before["workers"] if w["role"] == "actor"])
        assert [w["role"] for w in after["workers"] if cluster.node_of(w) is licensed] == ["actor"]
        stopped(process)
    finally:
        cluster.retire(licensed)


@SLOW
def test_two_runs_share_the_cluster_and_a_third_is_told_that_it_is_taken(cluster, command, tmp_path):
    joining = [*ENDLESS, "--address", cluster.address]
    folders = [tmp_path / "first", tmp_path / "second"]
    processes = [
        command("train", *flags(FULL_DQN | {"seed": seed}), *joining, "--dir", folder)
        for seed, folder in enumerate(folders)
    ]
    for folder in folders:
        status_once(folder, lambda status: status["steps"] > 500)
    refusal = ended(command("train", "ppo", "CartPole-v1", *joining), 2)
    assert "needs 2 CPUs, and the cluster has 0 free" in refusal
    assert not (tmp_path / "runs").exists()
    for process, folder in zip(processes, folders, strict=True):
        stopped(process)
        status = covey.status(folder)
        assert (status["recoveries"], status["weights_sha256"]) == (0, inline_twin(folder))


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        (["--actor-cpus", 4], "Each actor needs 4 CPUs on one node.*2 nodes with 3 CPUs"),
        pytest.param(["--actors", 6], "needs 7 CPUs, and the cluster has 6", marks=SLOW),
        pytest.param(["--device", "cuda", "--wait-for-resources", 1], "needs 1 GPU.*waiting 1 s", marks=SLOW),
        pytest.param(["--actors", 2, "--actor-cpus", 2, "--learner-cpus", 2], "not fit together", marks=SLOW),
    ],
)
def test_what_cannot_fit_is_refused_and_leaves_no_folder(cluster, command, tmp_path, asked, message):
    process = command("train", "ppo", "CartPole-v1", *asked, "--address", cluster.address, "--dir", "new/run")
    assert re.search(message, ended(process, 2))
    assert not (tmp_path / "new").exists()


@SLOW
def test_a_waiting_run_shows_its_demand_and_its_learner_takes_the_gpu_node_that_joins(
    cluster, command, tmp_path
):
    folder = tmp_path / "run"
    asked = ["--actors", 5, "--learner-resources", "GPU=1", "--shard-resources", "disk=1"]
    joining = ["--address", cluster.address, "--wait-for-resources", 200, "--dir", folder]
    process = command("train", "dqn", "CartPole-v1", *ENDLESS, *asked, *joining)
    said(process, "Waiting up to 200 s")
    wait_until(lambda: "'GPU': 1.0" in cluster.ray("status", "--address", cluster.address))

    with_gpu = cluster.add(cpus=1, gpus=1, disk=1)
    try:
        workers = status_once(folder, lambda status: status["steps"] and status["workers"])["workers"]
        assert {w["role"] for w in workers if cluster.node_of(w) is with_gpu} == {"learner", "shard"}
        stopped(process)
    finally:
        cluster.retire(with_gpu)


@SLOW
def test_auto_reserves_a_declared_gpu_for_the_learner(cluster, command, tmp_path):
    folder, with_gpu = tmp_path / "run", cluster.add(cpus=1, gpus=1)
    try:
        words = ["train", "ppo", "CartPole-v1", *ENDLESS, "--address", cluster.address]
        process = command(*words, "--actors", 3, "--dir", folder)
        workers = status_once(folder, lambda status: status["steps"] and status["workers"])["workers"]
        assert [w["role"] for w in workers if cluster.node_of(w) is with_gpu] == ["learner"]
        assert "needs 1 GPU, and the cluster has 0 free" in ended(command(*words, "--device", "cuda"), 2)
        stopped(process)
    finally:
        cluster.retire(with_gpu)


@SLOW
def test_one_ctrl_c_ends_the_wait_for_resources(cluster, command):
    waiting = ["--actors", 50, "--address", cluster.address, "--wait-for-resources", 1e4]
    process = command("train", "ppo", "CartPole-v1", *waiting)
    said(process, "Waiting up to")
    process.send_signal(signal.SIGINT)
    assert "Traceback" not in ended(process, 130)


@SLOW
def test_a_wrong_token_or_port_is_named(cluster, command):
    training, wrong = ["train", "ppo", "CartPole-v1"], "0123" * 16
    for words in (
        [*training, "--address", cluster.address],
        ["submit", "--address", cluster.url, "--", *training],
    ):
        output = ended(command(*words, RAY_AUTH_TOKEN=wrong), 2)
        assert "did not let us in" in output
        assert wrong not in output
    dashboard = cluster.url.removeprefix("http://")
    assert "not Ray's own port" in ended(command(*training, "--address", dashboard), 2)
    assert "no Ray Jobs server" in ended(command("submit", "--address", cluster.address, "--", *training), 2)


@SLOW
def test_a_job_trains_after_its_files_are_deleted_and_a_new_job_resumes_it(
    cluster, command, tmp_path, monkeypatch
):
    folder, project = tmp_path / "run", write_project(tmp_path / "project")
    submitting = ["submit", "--address", cluster.url]
    words = ["train", *flags(OWN | {"env": f"{project}/maze.py:Maze"}), *ENDLESS, "--dir", folder]
    words += ["--checkpoint-every", 0]
    first = command(*submitting, "--no-wait", "--", *words, cwd=project, PYTHONHASHSEED="7")
    job = ended(first).split()[-1]
    shutil.rmtree(project)
    assert len(nodes_by_role(status_once(folder, lambda status: status["steps"] > 500))["actor"]) == 2
    cluster.ray("job", "stop", "--address", cluster.url, job)
    status = covey.status(folder)
    assert (status["state"], status["checkpoints"]) == ("stopped", [status["steps"]])

    (write_project(project) / "notes.txt").write_text("With this, Ray unpacks it at another path.")
    steps = status["steps"] + 1_000
    output = ended(
        command(*submitting, "--", "resume", folder, "--steps", steps, cwd=project, PYTHONHASHSEED="7")
    )
    assert set(re.findall(r"\[actor \d\] a hashes to (\S+)", output)) == {str(hash_of_a(7))}
    assert output.count("Resuming from step") == 1
    assert re.search(r"\[actor 1\] made with \S*py_modules_files\S* \S*py_modules_files", output)
    assert "Ray deletes" not in output
    assert cluster.token not in output + json.dumps(cluster.ask("/api/jobs/"))

    status = covey.status(folder)
    assert (status["state"], status["exact"]) == ("finished", True)
    assert "say where it is now" in ended(command("eval", folder), 2)
    limited = ["--env-arg", "max_episode_steps=100"]  # The maze has no limit, and may be balanced for good.
    assert "Mean return" in ended(command("eval", folder, "--episodes", 1, *limited, cwd=project))
    monkeypatch.chdir(project)
    monkeypatch.syspath_prepend(project)
    assert status["weights_sha256"] == inline_twin(folder)


@SLOW
def test_a_plain_ray_job_joins_its_cluster_and_a_stop_waits_for_its_slow_round(cluster, tmp_path):
    folder, project = tmp_path / "run", write_project(tmp_path / "project")
    slow = ["--env-arg", "pause=0.1", "--envs-per-actor", 1, "--rollout-steps", 100, "--checkpoint-every", 0]
    submitting = ["job", "submit", "--address", cluster.url, "--working-dir", project, "--no-wait"]
    words = ["covey", "train", "ppo", "maze.py:Maze", *ENDLESS, *slow, "--dir", folder]
    cluster.ray(*submitting, "--submission-id", "plain", "--", *words)
    wait_until(lambda: (folder / "metrics.jsonl").exists() or cluster.ask("/api/jobs/plain")["end_time"])
    assert (folder / "metrics.jsonl").exists(), cluster.ask("/api/jobs/plain/logs")["logs"]
    workers = status_once(folder, lambda status: status["steps"] and status["workers"])["workers"]
    assert cluster.nodes[0] not in map(cluster.node_of, workers)  # A private Ray would descend from the head.
    cluster.ray("job", "stop", "--address", cluster.url, "plain")
    status = covey.status(folder)
    assert (status["state"], status["checkpoints"]) == ("stopped", [status["steps"]])


@SLOW
def test_a_job_reads_data_beside_its_env_on_every_node_and_its_run_outlasts_it(cluster, command, tmp_path):
    project = write_project(tmp_path / "project")
    (project / "bonus.txt").write_text("0.5")
    (project / "walls.py").write_text(
        "import pathlib\nfile = pathlib.Path(__file__).with_name('bonus.txt')\n"
        "BONUS = float(file.read_text())\nprint('read', file)"
    )
    words = [
        "--working-dir",
        project,
        "--no-ship-covey",
        "--",
        "train",
        "ppo",
        "maze.py:Maze",
        "--steps",
        100,
    ]
    output = ended(command("submit", "--address", cluster.url, *words, "--actors", 2))
    kept = Path(cluster.environment["HOME"], re.search(r"goes to ~/(\S+)", output)[1])
    assert covey.status(kept)["state"] == "finished" and "Ray deletes after" not in output
    assert "py_modules_files" not in output
    read = [re.search(rf"\[actor {index}\] read (\S+)", output)[1] for index in (0, 1)]
    assert {n.folder for n in cluster.nodes for path in read if Path(path).is_relative_to(n.folder)} == {
        node.folder for node in cluster.nodes[1:]
    }


def test_the_jobs_exit_status_is_ours_whatever_ray_address_says(cluster, command, tmp_path):
    (tmp_path / "empty").mkdir()
    words = ["submit", "--address", cluster.url, "--", "train", "ppo", "CartPole-v1", "--actors", 50]
    process = command(*words, cwd=tmp_path / "empty", RAY_ADDRESS=cluster.address)
    assert "needs 51 CPUs" in ended(process, 2)


@SLOW
def test_ctrl_c_leaves_the_job_running_and_a_stop_ends_the_stream(cluster, command, tmp_path):
    def following(folder):
        words = ["train", "ppo", "CartPole-v1", *ENDLESS, "--dir", folder]
        process = command("submit", "--address", cluster.url, "--", *words)
        said(process, "Running entrypoint")
        return process, said(process, "ray (job stop .*)")[1].split()

    process, stop = following(tmp_path / "left")
    process.send_signal(signal.SIGINT)
    assert "The job goes on" in ended(process, 130)
    status_once(tmp_path / "left", lambda status: status["steps"])
    cluster.ray(*stop)

    process, stop = following(tmp_path / "followed")
    status_once(tmp_path / "followed", lambda status: status["steps"])
    cluster.ray(*stop)
    assert "Continue with: covey resume" in ended(process, 143)


@SLOW
@pytest.mark.parametrize("how", ["joined", "submitted"])
def test_a_sweep_on_the_cluster_runs_the_users_files_and_has_the_local_hash(cluster, command, tmp_path, how):
    project, study = write_project(tmp_path / "project"), tmp_path / "study"
    sweep = ["sweep", "ppo", "maze.py:Maze", "--steps", 500, "--eval-every", 0, "--seeds", 1, "--dir", study]
    if how == "joined":
        ended(command(*sweep, "--no-inline", "--address", cluster.address, cwd=project))
    else:
        ended(command("submit", "--address", cluster.url, "--", *sweep, cwd=project))
    alone = {"steps": 500, "eval_every": 0, "seed": 1, "inline": True, "dir": tmp_path / "alone", **QUIET}
    result = covey.train("ppo", f"{project}/maze.py:Maze", **alone)
    assert covey.status(study / "seed=1")["weights_sha256"] == result.weights_sha256
