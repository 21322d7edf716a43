from types import SimpleNamespace

import pytest

from egress_proxy.connection.upstream import tls
from egress_proxy.model.names import AliasId
from egress_proxy.model.routing.target import Target

TARGET = Target(AliasId("shop", "pay"), "remote.test", 443, "remote.test", True)


@pytest.mark.parametrize(("leaks", "resumed", "reads"), [(False, True, 9), (True, True, 0), (True, False, 3)])
def test_where_reading_a_session_leaks_that_is_seldom_done(monkeypatch, leaks, resumed, reads):
    class Handshaken:
        session_reused, session = resumed, property(lambda _: seen.append("a read"))

    seen, remotes = [], tls.RemoteTls(None)
    monkeypatch.setattr(tls, "_READING_LEAKS", leaks)
    until = remotes._learn(TARGET, tls._Known(), x25519=True, after_failure=False)
    for _ in range(9):
        remotes.remember(TARGET, SimpleNamespace(checked_until=until, error=None, ssl_object=Handshaken()))
    assert len(seen) == reads
