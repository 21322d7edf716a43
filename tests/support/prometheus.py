"""A real Prometheus on loopback."""

import json
import math

import urllib3

from tests.support.servers import free_port, start
from tests.support.waiting import PATIENCE, wait_for


class Prometheus:
    """Scrapes the admin ports of `processes`, each second, until the lab closes."""

    def __init__(self, lab, *processes, rules=()):
        targets = [process.wait_for_event("admin listening")["address"] for process in processes]
        job = {"job_name": "egress-proxy", "scrape_interval": "1s", "static_configs": [{"targets": targets}]}
        (lab.folder / "prometheus.yml").write_text(
            json.dumps({"scrape_configs": [job], "rule_files": list(map(str, rules))})
        )
        port = free_port()
        self._url = f"http://127.0.0.1:{port}"
        flags = "--config.file=prometheus.yml", "--storage.tsdb.path=tsdb", "--log.level=warn"
        start(lab, port, "prometheus", f"--web.listen-address=127.0.0.1:{port}", *flags)
        wait_for(lambda: self._get("/-/ready").status == 200, "Prometheus")

    def query(self, expression):
        """The labels of each series in the answer that a graph could draw."""
        reply = self._get("/api/v1/query", query=expression)
        assert reply.status == 200, (expression, reply.data)
        series = reply.json()["data"]["result"]
        return [each["metric"] for each in series if math.isfinite(float(each["value"][1]))]

    def _get(self, path, **fields):
        return urllib3.request("GET", self._url + path, fields=fields, timeout=PATIENCE)
