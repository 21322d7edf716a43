"""Pods that run to an end. They mount nothing, so all that they know of us comes from the webhook."""

import json
import threading
from contextlib import contextmanager

from tests.cluster.support.kube import PATIENCE, Failed, apply, get, kubectl, manifest, wait_for
from tests.cluster.support.pods import python
from tests.support.waiting import background

INJECT = {"egress-proxy/inject": "true"}


def admit(path, labels, **annotations):
    """The Pod as the API server would store it."""
    pod = manifest("Pod", path, labels=labels, spec={"containers": [python("--version")]})
    pod["metadata"]["annotations"] = {f"egress-proxy/{key}": value for key, value in annotations.items()}
    return json.loads(kubectl("create", "--dry-run=server", "-ojson", "-f-", stdin=json.dumps(pod)))


def wait_for_webhook():
    """Its pod is ready a moment before the API server has a way to it."""

    def answers():
        try:
            return admit("shop/probe", INJECT, links="probe")  # a link needs the private path too
        except Failed:
            return False

    wait_for(answers, "the webhook")


@contextmanager
def admitting_steadily(**annotations):
    """Submits one labelled Pod after another. Yields a list of what became of each: `injected`, or else."""
    outcomes, stop = [], threading.Event()

    def submit():
        while not stop.wait(0.2):
            try:
                pod = admit("shop/steady", INJECT, **annotations)
                outcomes.append("injected" if "SSL_CERT_FILE" in str(pod) else "not injected")
            except Failed as error:
                outcomes.append(str(error))

    submitting = background(submit)
    try:
        yield outcomes
    finally:
        stop.set()
        submitting.result(PATIENCE)
    print(f"{len(outcomes)} Pods submitted")


class Job:
    """Runs `script` in `count` Pods, none of them twice. `wait_for_links` is egress-proxy/wait-for-links."""

    def __init__(self, path, script, count=1, labels=None, env=None, **annotations):
        self.path = path
        variables = [{"name": name, "value": value} for name, value in (env or {}).items()]
        metadata = {
            "labels": labels or {},
            "annotations": {f"egress-proxy/{key.replace('_', '-')}": it for key, it in annotations.items()},
        }
        pod = {
            "restartPolicy": "Never",
            "automountServiceAccountToken": False,
            "containers": [python("-c", script, cpu="25m") | {"env": variables}],
        }
        template = {"metadata": metadata, "spec": pod}
        spec = {"completions": count, "parallelism": 10, "backoffLimit": 0, "template": template}
        apply(manifest("Job", path, "batch/v1", spec=spec))

    def output(self):
        """The lines that its Pods printed, once all have succeeded."""
        ends = wait_for(lambda: get("job", self.path)["status"].get("conditions"), f"{self.path} to end")
        namespace, name = self.path.split("/")
        text = kubectl("logs", "-n", namespace, f"--selector=job-name={name}", "--tail=-1")
        assert not any(end["type"].startswith("Fail") for end in ends), text
        return text.splitlines()
