"""The dashboard and the alerts, against a real Prometheus that scrapes a loaded cluster."""

import json
import math
import random
import re
import shutil
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
import yaml

from tests.checkpoints import VOCAB_SIZE
from tests.support.clusters import running_cluster, wait_until

pytestmark = pytest.mark.deploy

ROOT = Path(__file__).parents[2]
MONITORING = ROOT / "deploy/monitoring"
MANUAL = (ROOT / "docs/monitoring.md").read_text()
DASHBOARD = json.loads((MONITORING / "dashboard.json").read_text())
ALERTS = yaml.safe_load((MONITORING / "alerts.yml").read_text())["groups"][0]["rules"]
PANEL_QUERIES = {
    f"{panel['title']} {target['refId']}": target["expr"]
    for panel in DASHBOARD["panels"]
    for target in panel.get("targets", [])
}
# The window spans the whole test, however slow the machine.
VARIABLES = {"$model": "tiny", "$instance": ".*", "$__rate_interval": "10m"}


def tool(name):
    return shutil.which(name) or pytest.fail(f"{name} is not on PATH; run `make test-deploy`")


def promtool(*arguments):
    done = subprocess.run([tool("promtool"), *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


class Prometheus:
    def __init__(self, http, cluster):
        self.http, self.cluster = http, cluster

    def is_ready(self):
        try:
            return self.http.get("/-/ready").is_success
        except httpx.TransportError:
            return False

    def query(self, query):
        for name, value in VARIABLES.items():
            query = query.replace(name, value)
        reply = self.http.post("/api/v1/query", data={"query": query})
        assert reply.is_success, reply.text
        return reply.json()["data"]["result"]

    def values(self, query):
        return [float(series["value"][1]) for series in self.query(query)]

    def assert_has_data(self, query):
        values = self.values(query)
        assert values
        assert all(map(math.isfinite, values)), values

    def catch_up(self):
        """Waits for a scrape that began after this call."""
        (now,) = self.values("vector(time())")
        wait_until(lambda: self.values(f"timestamp(paceline:ready) > {now}"))


@contextmanager
def scraping(cluster, folder):
    """Runs deploy/prometheus.yml, with only the target and the pace changed."""
    config = yaml.safe_load((ROOT / "deploy/prometheus.yml").read_text())
    config["rule_files"] = [str(ROOT / "deploy" / name) for name in config["rule_files"]]
    config["global"] = {"evaluation_interval": "1s"}
    (job,) = config["scrape_configs"]
    job["scrape_interval"] = "1s"
    job["static_configs"] = [{"targets": [cluster.url.removeprefix("http://")]}]
    (folder / "config.yml").write_text(yaml.safe_dump(config))
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    flags = ["--config.file=config.yml", "--storage.tsdb.path=data", "--log.level=warn"]
    command = [tool("prometheus"), *flags, f"--web.listen-address={address}"]
    with (
        subprocess.Popen(command, cwd=folder) as process,
        httpx.Client(base_url=f"http://{address}", trust_env=False, timeout=60) as http,
    ):
        try:
            prometheus = Prometheus(http, cluster)
            wait_until(lambda: process.poll() is not None or prometheus.is_ready())
            assert process.poll() is None, "Prometheus did not start"
            yield prometheus
        finally:
            process.kill()


@pytest.fixture(scope="module")
def prometheus(granite, tmp_path_factory):
    """It has seen drafts, preemptions, prefix hits, a refusal, a restart and a lost frontend."""
    tool("prometheus")
    rng = random.Random(0)
    # The bias makes a random model go on repeating its prompt's tokens.
    load = [
        (tokens * 12, {"max_tokens": 70, "logit_bias": dict.fromkeys(tokens, 50)})
        for tokens in (rng.sample(range(2, VOCAB_SIZE - 4), 3) for _ in range(8))
    ]
    flags = {"kv_cache_tokens": 176, "adaptive_drafts": False, "served_model_name": "tiny"}
    with (
        running_cluster(granite, ranks=2, api_server_count=2, **flags) as cluster,
        scraping(cluster, tmp_path_factory.mktemp("prometheus")) as prometheus,
    ):
        prometheus.catch_up()  # a rate needs a sample from before the load
        cluster.all_at_once(load)
        cluster.post("/v1/completions", prompt=[5] * 999)
        cluster.supervisor.children[-1].process.kill()
        wait_until(lambda: cluster.metric("paceline:restarts_total"))
        wait_until(lambda: cluster.metric("paceline:ready"), seconds=120)
        cluster.one_by_one(load[:1] * 2)
        prometheus.catch_up()  # and one from before a frontend's count starts again
        cluster.replace_frontend(0)
        prometheus.catch_up()
        yield prometheus


@pytest.mark.parametrize(
    "counter",
    [
        "vllm:num_preemptions_total",
        "vllm:prefix_cache_hits_total",
        "vllm:spec_decode_num_accepted_tokens_total",
        'paceline:expert_choices_total{rank="0"}',
        'paceline:expert_choices_total{rank="1"}',
        'paceline:restarts_total{cause="died"}',
        "paceline:paused_seconds_total",
        "paceline:frontends_lost_total",
        "paceline:router_cpu_seconds_total",
        'paceline:frontend_cpu_seconds_total{frontend="0"}',
        'paceline:frontend_cpu_seconds_total{frontend="1"}',
        "paceline:sequence_paused_seconds_total",
        "paceline:intake_seconds_total",
        'paceline:refusals_total{code="context_length_exceeded"}',
    ],
)
def test_the_load_is_seen(prometheus, counter):
    assert prometheus.values(f"increase({counter}[10m]) > 0")


@pytest.mark.parametrize("panel", PANEL_QUERIES)
def test_a_panel_has_data(prometheus, panel):
    prometheus.assert_has_data(PANEL_QUERIES[panel])


def test_the_variables_have_values(prometheus):
    queries = [v["query"] for v in DASHBOARD["templating"]["list"] if v["type"] == "query"]
    assert queries
    for query in queries:
        selector, label = re.fullmatch(r"label_values\((.+), (\w+)\)", query).groups()
        (series,) = prometheus.query(selector)
        assert series["metric"][label]


@pytest.mark.parametrize("alert", ALERTS, ids=lambda alert: alert["alert"])
def test_an_alert_has_data_to_compare(prometheus, alert):
    measured = re.fullmatch(r"(.+) (?:==|>=|>) [\d.]+", alert["expr"])[1]
    prometheus.assert_has_data(measured)


@pytest.mark.parametrize("alert", ['"PacelineRestarted",cause="died"', '"PacelineFrontendLost"'])
def test_a_fault_fires_its_alert(prometheus, alert):
    wait_until(lambda: prometheus.values(f'ALERTS{{alertstate="firing",alertname={alert}}}'))


def test_the_manual_lists_just_the_exported_metrics(prometheus):
    exported = re.findall(r"^# TYPE (\S+) (\w+)", prometheus.cluster.get("/metrics").text, re.M)
    rows = re.findall(r"^\| `(\w+:\w+)\S*` \| (\w+) \|", MANUAL, re.M)
    assert sorted(rows) == sorted(exported)


def test_the_rules_and_configurations_are_valid():
    promtool("check", "rules", MONITORING / "alerts.yml")
    promtool("check", "config", ROOT / "deploy/prometheus.yml", MONITORING / "prometheus.yml")


def test_each_alert_fires_when_it_should_and_not_otherwise():
    promtool("test", "rules", MONITORING / "alerts_test.yml")
    tests = yaml.safe_load((MONITORING / "alerts_test.yml").read_text())["tests"]
    cases = {(c["alertname"], "exp_alerts" in c) for t in tests for c in t["alert_rule_test"]}
    assert cases == {(alert["alert"], fires) for alert in ALERTS for fires in (True, False)}


def test_each_alert_has_its_runbook_entry():
    entries = re.findall(r"^### (Paceline\w+)$", MANUAL, re.M)
    assert entries == [alert["alert"] for alert in ALERTS]
    for alert in ALERTS:
        assert alert["annotations"]["runbook"] == f"docs/monitoring.md#{alert['alert'].lower()}"


def test_compose_publishes_only_on_loopback_with_a_key_and_mounts_files_that_exist():
    services = yaml.safe_load((ROOT / "deploy/compose.yaml").read_text())["services"].values()
    assert all(port.startswith("127.0.0.1:") for service in services for port in service["ports"])
    (key,) = (each["environment"]["PACELINE_API_KEY"] for each in services if "build" in each)
    assert key.startswith("${PACELINE_API_KEY:?")  # which refuses an unset or empty one
    sources = [volume.split(":")[0] for service in services for volume in service["volumes"]]
    assert all((ROOT / "deploy" / path).exists() for path in sources if path.startswith("."))
