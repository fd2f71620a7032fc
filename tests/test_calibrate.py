import json

import pytest
from helpers import QUICK

from sdu.experiments.calibrate import Repeats
from sdu.runs.results import read_record


@pytest.fixture
def calibrate(sdu, tmp_path):
    def run(*settings):
        (tmp_path / "quick.toml").write_text("\n".join(['name = "smoke"', *QUICK, *settings]))
        return sdu("calibrate", "--profile", "quick.toml", "--out", "measured", "--repeats", 3, "--vary-cpu")

    return run


@pytest.mark.slow
def test_repeats_with_other_seeds_and_cpus_give_expected_results(sdu, calibrate, tmp_path):
    assert calibrate("unlearn.alpha = 0").status == 0
    repeats = read_record(tmp_path / "measured/repeats.json", Repeats).repeats
    assert [repeat.results.seeds for repeat in repeats] == [[1001], [2001], [3001]]
    assert repeats[0].device != repeats[1].device

    verdict = sdu("check", "measured/repeat-2", "--expected", "measured", "--json").json
    assert [number["passed"] for number in verdict["numbers"]] == [True] * 18
    values = [repeat.results.mean("npo", "keyword_log_prob") for repeat in repeats]
    (number,) = [number for number in verdict["numbers"] if number["name"] == "npo/keyword_log_prob"]
    assert number["expected"] == pytest.approx(sum(values) / 3, abs=1e-4)

    expected = tmp_path / "measured/expected.json"
    expected.write_text(json.dumps(json.loads(expected.read_text()) | {"profile": "small"}))
    assert "for the small profile" in sdu("check", "measured/repeat-2", "--expected", "measured").error


def test_a_run_whose_mechanism_fails_sets_nothing(calibrate, tmp_path):
    assert "fails forget_loss_rose" in calibrate("unlearn.learning_rate = 0").error
    assert not (tmp_path / "measured/expected.json").exists()
