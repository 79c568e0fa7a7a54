import pytest

import covey
from tests import envs
from tests.cluster.rundir.test_s3 import bucket  # noqa: F401
from tests.helpers import QUIET


@pytest.mark.slow
def test_recording_to_and_fitting_from_s3_shows_no_password(bucket, train, tmp_path, capsys):  # noqa: F811
    policy = train("dqn", envs.Counter, steps=1).policy
    for path in (bucket("data/a.parquet"), tmp_path / "a.parquet"):
        covey.record(policy, path, episodes=5)
    with pytest.raises(covey.ConfigError, match="never overwrites") as refusal:
        covey.record(policy, bucket("data/a.parquet"))
    remote = covey.fit("dqn", bucket("data"), epochs=2, dir=bucket("fit"))
    local = covey.fit("dqn", tmp_path / "a.parquet", epochs=2, dir=tmp_path / "fit", **QUIET)
    assert covey.status(bucket("fit"))["weights_sha256"] == remote.weights_sha256 == local.weights_sha256
    assert "hush" not in str(refusal.value) + capsys.readouterr().err
