import os

from covey.cluster.hosting.local_ray import janitor_of, private_folder
from tests.helpers import launch


def test_a_worker_that_nobody_listed_is_ended_and_a_reader_of_its_log_is_not():
    folder, asleep = private_folder(), ("-S", "-c", "import time; time.sleep(120)")
    with janitor_of(folder):
        worker = launch(*asleep, f"--temp-dir={folder}/ray", env=os.environ | {"RAY_TMPDIR": folder})
        reader = launch(*asleep, f"{folder}/ray/raylet.out")
    with worker, reader:
        ended = worker.poll() is not None, reader.poll() is not None
        worker.kill()
        reader.kill()
    assert ended == (True, False)
