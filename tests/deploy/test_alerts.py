"""promtool judges each alert on series that should fire it, and on series that should not."""

import re
import subprocess
from pathlib import Path

import yaml

from tests.support.waiting import require_program

RULES = Path(__file__).parents[2] / "deploy/monitoring/alerts.yml"
OK = 'warmgate_requests_total{model="m",outcome="ok"}'
FIRST = "warmgate_time_to_first_token_by_priority_seconds"
WANTED = 'warmgate_replicas_wanted{model="m"}'
# alert: (the series that decides, its values when bad, its values when fine, other series)
CASES = {
    "RequestsFail": (OK.replace("ok", "broken"), "0+2x30", "0+0.5x30", {OK: "0+100x30"}),
    "Overloaded": (OK.replace("ok", "overloaded"), "0+1x30", "0x25 9x5", {}),
    "FirstTokenSlow": (
        FIRST + '_bucket{model="m",priority="high",le="5.0"}',
        "0+90x30",
        "0+96x30",
        {FIRST + '_count{model="m",priority="high"}': "0+100x30"},
    ),
    "StreamsCrawl": (
        'warmgate_time_per_output_token_seconds_bucket{model="m",le="0.25"}',
        "0+80x30",
        "0+95x30",
        {'warmgate_time_per_output_token_seconds_count{model="m"}': "0+100x30"},
    ),
    "ReplicasMissing": (
        'warmgate_replicas{model="m",state="ready"}',
        "1x30",
        "2x15 1x15",
        {WANTED: "2x30"},
    ),
    "ReplicasKeepFailing": ('warmgate_replica_restarts_total{model="m"}', "0+1x30", "7x9 8x21", {}),
    "ReplicaEjected": ('warmgate_replica_ejections_total{replica="r"}', "0x25 1x5", "0x9 1x21", {}),
    "RollStopped": ('warmgate_roll_stopped{model="m"}', "1x25 0 1x4", "1x9 0x21", {}),
    "FileInvalid": ("warmgate_file_valid", "0x30", "1x27 0x3", {}),
    "ControllerDown": ('up{role="controller"}', "1x20 0x10", "1x29 0", {"up": "0x30"}),
    "GatewayDown": ('up{role="gateway",instance="g"}', "1x20 0x10", "1x27 0x3", {"up": "0x30"}),
    "RevocationsStalled": ('warmgate_revocations_stalled{instance="g"}', "0x27 1x3", "0x29 1", {}),
    "StoreAway": ('warmgate_store_up{instance="g"}', "1x20 0x10", "1x27 0x3", {}),
    "BudgetNearlyUsed": ('warmgate_budget_used_ratio{tenant="t"}', "0.8x30", "0.79x30", {}),
    "GatewayCutOff": ('warmgate_peers_missing{instance="g"}', "1x30", "0x27 1x3", {}),
}


def test_each_alert_fires_when_it_should_and_only_then(tmp_path):
    require_program("promtool")
    [group] = yaml.safe_load(RULES.read_text())["groups"]
    tests = []
    for rule in group["rules"]:
        series, bad, fine, others = CASES[rule["alert"].removeprefix("Warmgate")]
        labels = dict(re.findall(r'(model|instance|replica|tenant)="(\w)"', series))
        summary = re.sub(r"{{.*?}}", "".join(labels.values()), rule["annotations"]["summary"])
        fired = {"exp_labels": labels | rule["labels"], "exp_annotations": {"summary": summary}}
        for values, expected in ((bad, [fired]), (fine, [])):
            given = [{"series": s, "values": v} for s, v in (others | {series: values}).items()]
            check = {"eval_time": "30m", "alertname": rule["alert"], "exp_alerts": expected}
            tests.append({"interval": "1m", "input_series": given, "alert_rule_test": [check]})
    assert len(tests) == 2 * len(CASES)
    path = tmp_path / "test.yml"
    path.write_text(yaml.safe_dump({"rule_files": [str(RULES)], "tests": tests}))
    done = subprocess.run(["promtool", "test", "rules", path], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
