import shutil

import covey
from tests.helpers import QUIET


def test_in_a_ray_job_a_run_without_a_dir_outlasts_the_working_directory(tmp_path, monkeypatch):
    working = tmp_path / "session/runtime_resources/working_dir_files/_ray_pkg_0123"
    working.mkdir(parents=True)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(working)
    result = covey.train("ppo", "CartPole-v1", steps=1, eval_every=0, inline=True, **QUIET)
    monkeypatch.chdir(tmp_path)
    shutil.rmtree(working)
    [kept] = covey.status(tmp_path / "home/covey-jobs")["runs"]
    assert (kept["dir"], kept["weights_sha256"]) == (result.dir, result.weights_sha256)
