"""A secret that is given to `covey submit`, on a real cluster."""

import json
from contextlib import closing
from pathlib import Path

import pytest

from tests.cluster.hosting.loopback_cluster import LoopbackCluster
from tests.helpers import finish, launch

SECRETS = ("k3y-of-the-api", "pa55-of-the-db", "l0gin-of-the-lab")
CLIENT = f"""
from gymnasium.envs.classic_control import CartPoleEnv

class Client(CartPoleEnv):
    def __init__(self, api_key, db, login):
        super().__init__()
        assert (api_key[::-1], db[17:31][::-1], login[::-1]) == {tuple(one[::-1] for one in SECRETS)}
"""


@pytest.fixture(scope="module")
def cluster():
    with closing(LoopbackCluster()) as cluster:
        cluster.start(workers=1, cpus=2)
        yield cluster


@pytest.mark.slow
@pytest.mark.parametrize("command", ["train", "sweep --seeds 1"])
def test_the_envs_get_it_and_no_list_log_or_file_has_it(cluster, tmp_path, command):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/client.py").write_text(CLIENT)
    words = f"{command} --steps 64 --eval-every 0 --dir {tmp_path}/run --env-secret login=LAB_LOGIN"
    words += f" --env-arg api_key={SECRETS[0]} --env-arg db=postgresql://ann:{SECRETS[1]}@db/sales"
    process = launch(
        *("-m", "covey", "submit", "--address", cluster.url, "--", *words.split(), "ppo", "client.py:Client"),
        cwd=tmp_path / "project",
        env=cluster.environment | {"LAB_LOGIN": SECRETS[2]},
    )
    output = finish(process)
    assert process.returncode == 0, output
    assert list(tmp_path.glob("run/**/policy.safetensors"))
    texts = {"output": output.encode(), "jobs": json.dumps(cluster.ask("/api/jobs/")).encode()}
    for folder in (tmp_path, *(node.folder for node in cluster.nodes)):
        texts |= {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}
    assert any(str(name).endswith("client.py") and tmp_path not in Path(name).parents for name in texts)
    assert [name for name, text in texts.items() if any(one.encode() in text for one in SECRETS)] == []
