from benchmarks import sweep


def test_the_sweep_runs(capsys, monkeypatch):
    monkeypatch.setattr(sweep, "BUDGET_SECONDS", 0)
    sweep.main(["GaussianNB", "--cells", "1", "--seconds", "0.001", "--peers", "sklearn"])
    assert "GaussianNB.predict_proba" in capsys.readouterr().out
