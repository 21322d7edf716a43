"""Logs in to a PostgreSQL server with an alias's user and password, inside TLS that has been verified."""

import re
from hashlib import md5
from typing import Any
from weakref import WeakKeyDictionary

import trio
from scramp import ScramClient, ScramException

from egress_proxy.connection.io.fibers import current_fiber, in_trio
from egress_proxy.connection.io.messages import Messages
from egress_proxy.connection.io.turns import Tenant
from egress_proxy.model.postgresql import message
from egress_proxy.model.results import Refusal, Result
from egress_proxy.model.secrets.credentials import Pair

MAX_MESSAGE = 8 << 10  # bytes, until we are in
ROUNDS = range(4096, 100_001)  # of SCRAM's hash: from PostgreSQL's default, to about 50 ms of our CPU
MAX_NOTICES = 16

_OK, _CLEARTEXT, _MD5, _SASL, _SASL_CONTINUE, _SASL_FINAL = 0, 3, 5, 10, 11, 12
_SQLSTATE = re.compile(rb"(?:\A|\0)C([0-9A-Z]{5})\0").search
_CHALLENGE = re.compile(rb"r=[^,]*+,s=[^,]*+,i=([0-9]{1,10})").fullmatch
_HASHING = WeakKeyDictionary[
    Tenant, trio.CapacityLimiter
]()  # so each takes one thread, and waits for no other
_MEANINGS = {
    "28P01": ("the password is wrong", "correct the Secret"),
    "28000": ("it does not admit that user from here", "check the Secret's username, and its pg_hba.conf"),
    "53300": ("it has too many connections", ""),
    "57P03": ("it is starting or stopping", ""),
}


class LoginFailed(Refusal):
    def __init__(self, cause: str, cure: str = "", sqlstate: str = "08004") -> None:
        super().__init__(Result.LOGIN_FAILED, f"PostgreSQL did not let the alias's user in: {cause}", cure)
        self.sqlstate = sqlstate


async def log_in(remote: Messages, start_up: bytes, login: Pair) -> bytes:
    """Returns what the client is to be told ahead of its being in. Raises Refusal."""
    try:
        return await _Login(remote, *login).run(start_up)
    except OSError:
        raise LoginFailed("it closed the connection") from None
    except (ScramException, ValueError):  # their words may hold the password
        raise LoginFailed("it did not prove that it knows the password") from None


class _Login:
    def __init__(self, remote: Messages, user: bytes, password: bytes) -> None:
        self._remote, self._user, self._password = remote, user, password
        self._for_client: list[bytes] = []

    async def run(self, start_up: bytes) -> bytes:
        await self._remote.send(start_up)
        method, details = await self._next_request()
        if method == _SASL:
            await self._scram(details)
        elif method == _MD5:
            stored = md5(self._password + self._user).hexdigest().encode()
            await self._answer(b"md5" + md5(stored + details).hexdigest().encode() + b"\0")
        elif method == _CLEARTEXT:
            await self._answer(self._password + b"\0")
        if method in (_SASL, _MD5, _CLEARTEXT):
            method, _ = await self._next_request()
        if method != _OK:
            raise LoginFailed(
                "it asks for something other than a password", "allow scram-sha-256 in its pg_hba.conf"
            )
        return b"".join(self._for_client)

    async def _scram(self, offered: bytes) -> None:
        mechanisms = {name.decode("latin-1") for name in offered.split(b"\0")} & {
            "SCRAM-SHA-256",
            "SCRAM-SHA-256-PLUS",
        }
        assert self._remote.socket.tls
        binding: Any = None
        if "SCRAM-SHA-256-PLUS" in mechanisms:
            binding = "tls-server-end-point", self._remote.socket.tls.ssl_object
        scram = ScramClient(sorted(mechanisms), "ignored", self._password.decode(), channel_binding=binding)
        first = scram.get_client_first().encode()
        await self._answer(scram.mechanism_name.encode() + b"\0" + len(first).to_bytes(4) + first)
        challenge = await self._expect(_SASL_CONTINUE)
        if not (found := _CHALLENGE(challenge)):
            raise ValueError
        if (rounds := int(found[1])) not in ROUNDS:
            cure = f"set the password anew, with scram_iterations from {ROUNDS[0]} to {ROUNDS[-1]}"
            raise LoginFailed(f"it asks for {rounds} rounds of SCRAM", cure)
        scram.set_server_first(challenge.decode())
        limiter = _HASHING.setdefault(current_fiber().tenant, trio.CapacityLimiter(1))
        proof = await in_trio(trio.to_thread.run_sync)(scram.get_client_final, limiter=limiter)
        await self._answer(proof.encode())
        scram.set_server_final((await self._expect(_SASL_FINAL)).decode())

    async def _answer(self, body: bytes) -> None:
        await self._remote.send(message(b"p", body))

    async def _expect(self, method: int) -> bytes:
        found, details = await self._next_request()
        if found != method:
            raise ValueError
        return details

    async def _next_request(self) -> tuple[int, bytes]:
        while len(self._for_client) < MAX_NOTICES:
            head = await self._remote.read(5)
            if not 4 <= (size := int.from_bytes(head[1:])) <= MAX_MESSAGE or head[0] not in b"RENv":
                break
            kind, body = head[:1], await self._remote.read(size - 4)
            if kind == b"R":
                return int.from_bytes(body[:4]), body[4:]
            if kind == b"E":  # only its code is passed on, since its words could repeat ours
                code = found[1].decode() if (found := _SQLSTATE(body)) else "08004"
                cause, cure = _MEANINGS.get(code, ("it sent an error", "see its log"))
                raise LoginFailed(f"{cause} (SQLSTATE {code})", cure, code)
            self._for_client.append(head + body if kind == b"v" else b"")  # which protocol version it has
        raise LoginFailed("it does not answer as PostgreSQL does")
