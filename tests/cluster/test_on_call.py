"""`connections` from outside the cluster, and a Pod that is cut off in the middle of a stream."""

import json
import os
import subprocess
import time

from tests.cluster.support.kube import PATIENCE, kubectl, named
from tests.cluster.support.pods import Client
from tests.cluster.support.release import RAMP, pods, tls_port
from tests.support.proxy import run


def connections(*flags):
    ran = run("connections", f"--kubeconfig={os.environ['KUBECONFIG']}", *flags)
    assert ran.returncode == 0, ran
    return ran.stdout


def test_both_ramps_connections_are_listed_and_then_cut(client, pay):
    suspect, ramps = Client("shop/suspect"), pods(RAMP)
    ways = [{"name": pay, "address": it["status"]["podIP"], "port": tls_port(it)} for it in ramps]
    program = ["python", "/programs/client.py", "stream", json.dumps({"requests": ways})]
    command = ["kubectl", "exec", *named("pod", suspect.path), "--", *program]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as streaming:
        assert streaming.stdout.readline() == "started\n"
        rows = json.loads(connections("--alias=shop/pay", "--namespace=shop", "-o", "json"))
        listed = [row["ramp"] for row in rows if row["caller_pod"] == "suspect"]
        assert sorted(listed) == [it["metadata"]["name"] for it in ramps] and len(ramps) == 2
        print(connections())

        kubectl("annotate", *named("pod", suspect.path), "egress-proxy/blocked=true")
        annotated, ends = time.time(), json.loads(streaming.communicate(timeout=PATIENCE)[0])
    print(f"cut {max(when for when, _ in ends) - annotated:.2f} s after the annotation")
    assert all("ConnectionResetError" in how or "SSLEOFError" in how for _, how in ends), ends
    assert (suspect.get(pay)["status"], client.get(pay)["status"]) == (None, 200)

    kubectl("annotate", *named("pod", suspect.path), "egress-proxy/blocked-")
    suspect.reach(pay)
    suspect.delete()
