"""A sweep says what its trials warn of, and its resume sends the trackers what they lack."""

import pytest

import covey
from tests.cluster.test_trackers import SMALL, in_mlflow, points, query
from tests.helpers import QUIET, reports_of


@pytest.mark.slow
def test_an_unwritable_store_is_named_by_the_sweep_and_filled_by_its_resume(tmp_path, monkeypatch, capsys):
    store, study = tmp_path / "store", tmp_path / "study"
    store.write_text("A file, where the store's folder should be.")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{store}/mlflow.db")
    covey.sweep(**SMALL | QUIET | {"steps": 128}, track="mlflow", seeds=[1, 2], parallel=1, dir=study)
    said = capsys.readouterr().err
    assert "seed=1: mlflow lacks some of this run: " in said and str(store) in said
    assert "mlflow lacks reports of 2 of the 2 runs" in said and f"covey resume {study}" in said

    store.unlink()
    before = covey.status(study)
    assert covey.sweep(dir=study, resume=True, progress=False).state == "finished"
    assert "lacks" not in capsys.readouterr().err
    assert in_mlflow(store) == points([*reports_of(study / "seed=1"), *reports_of(study / "seed=2")])
    assert query(store, "select name, status from runs order by name") == [
        ("seed=1", "FINISHED"),
        ("seed=2", "FINISHED"),
    ]
    assert covey.status(study) == before
