import os
import subprocess

import pytest

from covey.cluster.hosting.local_ray import janitor_of, private_folder


@pytest.mark.parametrize("title", ["python --temp-dir={}/ray", "ray::IDLE"])
def test_a_worker_that_nobody_listed_is_ended_and_one_of_another_ray_is_not(title):
    folder = private_folder()
    with janitor_of(folder):
        ours, other = (
            subprocess.Popen(
                [title.format(folder), "120"], executable="sleep", env=os.environ | {"RAY_TMPDIR": its}
            )
            for its in (folder, "/elsewhere")
        )
    with ours, other:
        ended = ours.poll() is not None, other.poll() is not None
        ours.kill()
        other.kill()
    assert ended == (True, False)
