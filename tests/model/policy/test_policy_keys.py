"""What a namespace inherits from "*", and keys that were left with no value."""

import pickle

import pytest

from egress_proxy.model.policy.policy import parse_policy

OTHERS = {
    "allowHosts": ["ok.test"],
    "allowRanges": ["10.1.0.0/16"],
    "exportsTo": ["bank"],
    "requireLinks": True,
    "logRequests": True,
    "otherHosts": "report",
    "maxConnections": 5,
}
OWN = {
    "allowHosts": ["*"],
    "allowRanges": [],
    "exportsTo": None,
    "requireLinks": False,
    "logRequests": False,
    "otherHosts": "refuse",
    "maxConnections": 0,
}


def of_shop(**namespaces):
    return pickle.loads(pickle.dumps(parse_policy({"namespaces": namespaces}))).of("shop")


@pytest.mark.parametrize("key", OWN)
def test_a_namespace_inherits_each_key_that_it_does_not_set(key):
    own = {key: OWN[key]}
    assert dict(of_shop(shop=own, **{"*": OTHERS})) == dict(of_shop(shop=OTHERS | own))


@pytest.mark.parametrize("own", [{"logRequests": True}, {}, None])
def test_a_refusal_names_the_inherited_key(own):
    policy = parse_policy({"namespaces": {"*": {"allowHosts": ["ok.test"]}, "shop": own}})
    assert policy.forbids("shop", "ok.test") is None
    assert 'namespaces."*".allowHosts' in policy.forbids("shop", "other.test").cause


@pytest.mark.parametrize(
    "document",
    [
        {"crossNamespace": None},
        {"allowHosts": None},
        *({"namespaces": {"shop": {key: None}}} for key in ("allowHosts", "requireLinks", "maxConnections")),
        {"otherHosts": "report", "namespaces": {"shop": {"otherHosts": None}}},
    ],
    ids=str,
)
def test_no_value_is_never_the_most_open_setting(document):
    with pytest.raises(ValueError, match="has no value; write"):
        parse_policy(document)


def test_no_value_is_the_default_where_that_is_strict_or_an_empty_list():
    keys = "enforcement allowRanges denyRanges logRequests otherHosts callers namespaces"
    assert dict(parse_policy(dict.fromkeys(keys.split()))) == dict(parse_policy({}))


def test_a_second_spelling_of_a_namespace_does_not_replace_the_first():
    with pytest.raises(ValueError, match="spellings of the same"):
        parse_policy({"namespaces": {"shop": {"allowHosts": []}, "Shop": {}}})
