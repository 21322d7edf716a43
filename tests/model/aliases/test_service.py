import pytest
from hypothesis import given
from hypothesis import strategies as st

from egress_proxy.model.aliases.alias import Alias, Mode, Port, Protocol
from egress_proxy.model.aliases.service import parse_alias
from egress_proxy.model.names import AliasId

PAY = AliasId("shop", "pay")
UNTIDY = {
    "target": " Other.Test. ",
    "Mode": " ReEncrypt\n",
    "host-header": "PRESERVE",
    "server-name": "SNI.test",
    "remote-ca": " Corp.pem ",
    "also-hosts": "A.test , *.B.test,\n",
    "claim-ports": "True",
    "allow-namespaces": "Billing, *",
}


def parse(annotations, **spec):
    ours = {f"egress-proxy/{key}": value for key, value in annotations.items()}
    return parse_alias(PAY, {"other.test/mode": "x", **ours}, {"externalName": "api.test", **spec})


def test_defaults():
    assert parse({}) == Alias(PAY, "api.test", "api.test", Mode.PASSTHROUGH)


def test_case_and_spaces_do_not_matter():
    assert parse(UNTIDY, ports=[{"port": 443}]) == Alias(
        PAY,
        external_name="api.test",
        target="other.test",
        mode=Mode.REENCRYPT,
        preserve_host=True,
        server_name="sni.test",
        remote_ca="Corp.pem",
        also_hosts=("a.test", "*.b.test"),
        claim_ports=True,
        allow_namespaces=("billing", "*"),
        ports=(Port(443, 443),),
    )


@pytest.mark.parametrize(
    ("fields", "target", "protocol"),
    [
        ({"targetPort": "https"}, 443, None),
        ({"targetPort": 0}, 443, None),
        ({"targetPort": "8443", "appProtocol": " GRPC"}, 8443, Protocol.HTTP),
        ({"targetPort": 5432, "appProtocol": "postgresql"}, 5432, Protocol.POSTGRESQL),
        ({"appProtocol": "redis"}, 443, Protocol.OPAQUE),
    ],
)
def test_ports(fields, target, protocol):
    alias = parse({}, ports=[{"port": 443, **fields}, {"port": 53, "protocol": "UDP"}])
    assert (alias.port(443), alias.port(53)) == (Port(443, target, protocol), None)


@pytest.mark.parametrize(
    ("annotations", "spec", "words"),
    [
        ({"taget": "a.test"}, {}, "did you mean egress-proxy/target?"),
        ({"mode": "re-encrypt"}, {}, "did you mean reencrypt?"),
        ({"mode": ""}, {}, "expected one of passthrough, reencrypt"),
        ({"target": "https://a.test"}, {}, "leave out the scheme"),
        ({"target": "*.a.test"}, {}, "not a DNS name"),
        ({"also-hosts": ["a.test"]}, {}, "commas"),
        ({"remote-ca": "../key"}, {}, "not a ConfigMap key"),
        ({"claim-ports": "true"}, {}, "needs spec.ports"),
        ({}, {"externalName": None}, "spec.externalName"),
        ({}, {"ports": [{"port": 65536}]}, "spec.ports.0.port"),
        ({}, {"ports": [{"port": 1}, {"port": 1}]}, "twice"),
        ({}, {"ports": [{"port": 53, "protocol": "UDP"}]}, "only TCP"),
    ],
)
def test_a_problem_says_what_to_mend(annotations, spec, words):
    assert words in parse(annotations, **spec).problem


values = st.none() | st.integers() | st.text() | st.lists(st.text(), max_size=1)
ports = st.dictionaries(st.sampled_from(["port", "targetPort", "protocol", "appProtocol"]), values)


@given(st.dictionaries(st.sampled_from(list(UNTIDY)) | st.text(), values), values | st.lists(ports))
def test_anything_gives_an_alias_or_a_problem_on_one_line(annotations, ports):
    alias = parse(annotations, ports=ports)
    assert alias.problem.isprintable() if alias.problem else alias.target
