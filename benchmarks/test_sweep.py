import subprocess
import sys
from pathlib import Path

STALLED_PEER = """
import time, sklearn.naive_bayes, benchmarks.sweep as sweep
sklearn.naive_bayes.GaussianNB.predict_proba = lambda self, X: time.sleep(600)
sweep.main()
"""


def test_the_sweep_times_each_method_and_stops_a_stalled_peer():
    # The sweep forks, which a process that has run other tests' threads must not do.
    arguments = ["GaussianNB", "--cells", "1", "--seconds", "0.001", "--peers", "sklearn"]
    table = subprocess.check_output(
        [sys.executable, "-c", STALLED_PEER, *arguments], cwd=Path(__file__).parents[1], text=True
    )
    ratios = {words[3]: words[0] for words in map(str.split, table.splitlines()[1:-1])}
    assert set(ratios) == {"GaussianNB.fit", "GaussianNB.predict", "GaussianNB.predict_proba"}
    assert ratios["GaussianNB.predict_proba"].startswith(">")
