"""The benchmarks still run, at a size that says nothing about speed. Feast, a long install, is left out."""

import json
import sys

import numpy as np
import pytest

from benchmarks.suites import SUITES
from benchmarks.workload import Workload, WrongAnswerError

pytestmark = pytest.mark.heavy


def bench(out, *suites):
    from benchmarks.harness import execute

    execute(sys.executable, "-m", "benchmarks", *suites, "--rows", 5000, "--repeats", 1, "--seconds", 1, "--out", out)
    return json.loads((out / "results.json").read_text())


@pytest.mark.parametrize("suite", [suite for suite in SUITES if suite != "feast"])
def test_a_suite_runs_and_judges_its_targets(tmp_path, suite):
    results = bench(tmp_path, suite)[suite]["results"]
    assert any("at_least" in result or "at_most" in result for result in results)
    table = (tmp_path / "results.md").read_text()
    assert all(result["measure"] in table for result in results)
    assert (tmp_path / "chart.svg").exists() == any("headline" in result for result in results)


def test_a_rerun_replaces_only_its_own_results(tmp_path):
    first, second = bench(tmp_path, "cluster", "startup"), bench(tmp_path, "startup")
    assert second["cluster"] == first["cluster"]
    assert second["startup"] != first["startup"]


def test_a_target_is_judged_by_the_ratio_of_medians():
    from benchmarks.results import Result

    def verdict(**target):
        return Result("speed", "rows/s", [1, 6, 100], "peer", [2], **target).verdict

    assert [verdict(at_least=3), verdict(at_least=3.1), verdict(at_most=2.9), verdict()] == ["met", *["MISSED"] * 2, ""]


@pytest.mark.parametrize("damage", [np.flipud, np.zeros_like, lambda rows: rows[1:], lambda rows: rows * np.nan])
def test_a_wrong_answer_is_noticed(damage):
    workload, ids = Workload(100), np.arange(10)
    with pytest.raises(WrongAnswerError):
        workload.check(ids, damage(workload.vectors(ids)))
