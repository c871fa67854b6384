"""The benchmarks still run, at a size that says nothing about speed. Feast, a long install, is left out."""

import json
import sys

import numpy as np
import pytest
from click.testing import CliRunner

from benchmarks.suites import SUITES
from benchmarks.workload import Workload, WrongAnswerError

pytestmark = pytest.mark.heavy


def bench(out, *suites):
    from benchmarks.harness import execute

    execute(sys.executable, "-m", "benchmarks", *suites, "--rows", 5000, "--repeats", 1, "--seconds", 1, "--out", out)
    return json.loads((out / "results.json").read_text())


@pytest.mark.parametrize("suite", [suite for suite in SUITES if suite != "feast"])
def test_a_suite_judges_its_targets_and_gives_the_manual_its_tables(tmp_path, suite):
    from benchmarks.harness import ROOT

    run = bench(tmp_path, suite)[suite]
    assert any("at_least" in result or "at_most" in result for result in run["results"])
    assert all(result["measure"] in (tmp_path / "results.md").read_text() for result in run["results"])
    assert (tmp_path / "chart.svg").exists() == any("headline" in result for result in run["results"])
    heads = {f"| {' | '.join(table['head'])} |" for table in run["tables"]}
    assert heads
    for page in (tmp_path / "tables.md", ROOT / "docs/reference/performance.md"):
        assert heads <= set(page.read_text().splitlines())


def test_a_failed_suite_keeps_what_it_found_and_the_others_run(tmp_path, monkeypatch):
    from benchmarks import results
    from benchmarks.__main__ import main

    def fails(bench):
        yield results.Result("early", "ms", [1])
        raise WrongAnswerError

    results.save(tmp_path, "lookup", results.Run("", "", [results.Result("of an earlier run", "ms", [1])], [], True))
    monkeypatch.setattr("benchmarks.suites.swap.run", fails)
    monkeypatch.setattr("benchmarks.suites.delta.run", lambda bench: [results.Result("late", "ms", [1])])
    assert CliRunner().invoke(main, ["swap", "delta", "--out", str(tmp_path)]).exit_code == 1
    kept = [(run.results[0].measure, run.finished) for run in results.load(tmp_path).values()]
    assert kept == [("of an earlier run", True), ("early", False), ("late", True)]


def test_each_side_runs_its_own_code():
    from benchmarks.harness import RELEASE, TODAY, execute

    code = "import sys, kvexport.store, kvexport.server.launch; print('kvexport.core' in sys.modules)"
    assert [execute(sys.executable, "-c", code, side=side) for side in (TODAY, RELEASE)] == ["True\n", "False\n"]


def test_a_target_is_judged_by_the_ratio_of_medians():
    from benchmarks.results import Result

    def verdict(**target):
        return Result("speed", "rows/s", [1, 6, 100], "peer", [2], **target).verdict

    assert [verdict(at_least=3), verdict(at_least=3.1), verdict(at_most=2.9), verdict()] == ["met", *["MISSED"] * 2, ""]
    assert [verdict(at_least=bound, inverse=True) for bound in (0.3, 0.4)] == ["met", "MISSED"]


@pytest.mark.parametrize("damage", [np.flipud, np.zeros_like, lambda rows: rows[1:], lambda rows: rows * np.nan])
def test_a_wrong_answer_is_noticed(damage):
    workload, ids = Workload(100), np.arange(10)
    with pytest.raises(WrongAnswerError):
        workload.check(ids, damage(workload.vectors(ids)))
