"""The variables that send a Pod's HTTPS to the ramp's CONNECT port."""

from collections.abc import Collection

from egress_proxy.model.facts import Facts
from egress_proxy.model.pods.container_env import Entry, Env, edited, names_in, value_of
from egress_proxy.model.pods.no_proxy import LOCAL, Direct

DIRECT = "CLUSTER_NO_PROXY"  # for a Pod's own NO_PROXY to build on
NO_PROXY = "NO_PROXY", "no_proxy"
NO_GRPC_PROXY = "no_grpc_proxy"  # takes the place of no_proxy, in gRPC's C and Node libraries
_OTHER_CASE = {name: name.swapcase() for name in ("HTTPS_PROXY", "https_proxy", *NO_PROXY)}


def proxy_variables(facts: Facts, ramp: str, direct: Direct) -> dict[str, str]:
    """Empty if the ramp's Service has no CONNECT port."""
    service = facts.service_of(ramp)
    if not (service and service.connect_port):
        return {}
    url = f"http://{facts.ramps.full_name(ramp, facts.table.domains)}:{service.connect_port}"
    variables = dict.fromkeys((DIRECT, *NO_PROXY), ",".join(direct.entries))
    variables |= {"HTTPS_PROXY": url, "https_proxy": url}
    if direct.grpc_only:
        variables[NO_GRPC_PROXY] = ",".join(["$(no_proxy)", *direct.grpc_only])
    return variables


def with_the_cluster(env: Env, wanted: Collection[str], editable: bool) -> Env:
    """A container's variables, with our list added to its NO_PROXY. Own entries change only if `editable`."""
    own, env = names_in(env), _in_both_cases(env)
    for name in NO_PROXY:
        if name in wanted and _omits_the_cluster(env, name) and (editable or name not in own):
            env = edited(env, name, lambda theirs: f"$({DIRECT}),{theirs}")
    return env


def _in_both_cases(env: Env) -> Env:
    """Repeats the container's variables in the other letter case, where ours might otherwise win."""
    names = names_in(env)
    both: list[Entry] = []
    for variable in env:
        both.append(variable)
        if (other := _OTHER_CASE.get(variable.get("name", ""))) and other not in names:
            both.append({**variable, "name": other})
    return both


def omits_the_cluster(env: Env) -> bool:
    """Whether a container's own NO_PROXY leaves the cluster's names to the proxy."""
    return any(_omits_the_cluster(env, name) for name in NO_PROXY)


def _omits_the_cluster(env: Env, name: str) -> bool:
    value = value_of(env, name)
    covered = value == "*" or f"$({DIRECT})" in value or value.startswith(",".join(LOCAL))
    return name in names_in(env) and not covered
