"""The alert rules of the compose stack, under Prometheus's own promtool."""

import json
import re
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.heavy

FOLDER = Path(__file__).parents[2] / "examples" / "monitoring"

# Each series has a sample a minute. The model `bad` and the server `b` should fire every alert, and the others none.
SERIES = {
    'up{job="kvexport",instance="a"}': "1x90",
    'up{job="kvexport",instance="b"}': "0x90",
    'kvexport_requests_total{instance="a",status="200"}': "0+100x90",
    'kvexport_requests_total{instance="b",status="503"}': "0+100x90",
    'kvexport_damaged_reads_total{model="good"}': "1x90",
    'kvexport_damaged_reads_total{model="bad"}': "_x80 1x9",
    'kvexport_model_held{model="good"}': "0x80 1x9",
    'kvexport_model_held{model="bad"}': "1x90",
    'kvexport_live_version_age_seconds{model="good",instance="a"}': "0+60x90",
    'kvexport_live_version_age_seconds{model="bad",instance="a"}': "200000+60x90",
    'kvexport_live_version_age_seconds{model="bad",instance="b"}': "300000+60x90",
    'kvexport_mirror_lag_seconds{model="good"}': "1x90",
    'kvexport_mirror_lag_seconds{model="bad"}': "0+60x90",
    **{
        f'kvexport_label_{name}_total{{model="{model}",table="t",label="{label}"}}': f"0+{rate}x90"
        for model, label, missing in (("good", "live", 20), ("good", "c", 21), ("bad", "live", 0), ("bad", "c", 9))
        for name, rate in (("keys", 100), ("missing_keys", missing))
    },
}
FIRING = {
    "Down": 'instance="b"',
    "Failing": 'instance="b"',
    "Damage": 'model="bad"',
    "ModelHeld": 'model="bad"',
    "ModelOld": 'model="bad"',
    "MirrorBehind": 'model="bad",instance="b"',
    "MirrorStalled": 'model="bad"',
    "CanaryMisses": 'model="bad"',
}


def test_each_alert_fires_for_its_cause_alone(tmp_path):
    firing = {
        "expr": 'count by (alertname, model, instance) (ALERTS{alertstate="firing"})',
        "eval_time": "90m",
        "exp_samples": [
            {"labels": f'{{alertname="Kvexport{name}",{who}}}', "value": 1} for name, who in FIRING.items()
        ],
    }
    series = [{"series": name, "values": values} for name, values in SERIES.items()]
    test = {"interval": "1m", "input_series": series, "promql_expr_test": [firing]}
    (tmp_path / "test.yml").write_text(json.dumps({"rule_files": [str(FOLDER / "alerts.yml")], "tests": [test]}))
    subprocess.run(["promtool", "check", "config", FOLDER / "prometheus.yml"], check=True)
    subprocess.run(["promtool", "test", "rules", tmp_path / "test.yml"], check=True)


def test_the_rules_name_only_metrics_that_exist(sample_server):
    served = sample_server.http.get("/metrics").text
    for name in set(re.findall(r"kvexport_\w+", (FOLDER / "alerts.yml").read_text())) - {"kvexport_mirror_lag_seconds"}:
        assert f"# TYPE {name} " in served
