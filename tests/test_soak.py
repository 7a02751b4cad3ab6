from tests.soak import soak


def test_a_short_soak():
    report = soak(requests=500, every=100, seed=1)
    assert report["problems"] == []
    assert report["outcomes"]["loaded"] > 250
    assert set(report["faults"]) == {"kill", "pause"}
