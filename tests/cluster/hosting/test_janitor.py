import subprocess

import pytest

from covey.cluster.hosting.local_ray import janitor_of, private_folder


def asleep(title, folder):
    with open(f"{folder}/worker.log", "w") as log:
        variables = {} if title.startswith("ray::") else {"RAY_TMPDIR": str(folder)}
        return subprocess.Popen([title, "120"], executable="/bin/sleep", env=variables, stdout=log)


@pytest.mark.parametrize("title", ["python --temp-dir={}/ray", "ray::IDLE"])
def test_a_worker_that_nobody_listed_is_ended_and_one_of_another_ray_is_not(title, tmp_path):
    folder = private_folder()
    with janitor_of(folder):
        ours, other = (asleep(title.format(folder), its) for its in (folder, tmp_path))
    with ours, other:
        ended = ours.poll() is not None, other.poll() is not None
        ours.kill()
        other.kill()
    assert ended == (True, False)
