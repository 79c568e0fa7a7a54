"""`covey compare` pools fits by their data's content."""

import shutil

import covey


def test_fits_are_pooled_by_what_their_data_held(train, tmp_path):
    source, data, copy = (
        train("ppo", "CartPole-v1", steps=1).dir,
        tmp_path / "a.parquet",
        tmp_path / "b.parquet",
    )

    def fit(seed, path):
        covey.fit("ppo", path, epochs=1, seed=seed, dir=tmp_path / f"fits/{seed}", progress=False)

    covey.record(source, data, episodes=1, seed=1)
    shutil.copy(data, copy)
    fit(1, data)
    fit(2, copy)
    data.unlink()
    covey.record(source, data, episodes=1, seed=2)
    fit(3, data)
    groups = covey.compare(tmp_path / "fits", metric="charts/updates").groups
    assert sorted(group.seeds for group in groups) == [[1, 2], [3]]
    assert len({group.settings["data"] for group in groups}) == 2
