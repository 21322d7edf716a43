"""How a connection can end, and the two errors that the rest of the program raises."""

from enum import StrEnum, auto
from typing import NamedTuple, Self


class Result(StrEnum):
    """One closed list, shared by the access log, the metrics and docs/reference/results.md."""

    OK = auto()
    BAD_OPENING = auto()
    NO_NAME = auto()
    SHORT_NAME = auto()
    UNKNOWN_ALIAS = auto()
    BAD_ALIAS = auto()
    NO_PORT = auto()
    UNKNOWN_CALLER = auto()
    UNCONFIRMED_CALLER = auto()
    DENIED = auto()
    WRONG_RAMP = auto()
    ADDRESS_DENIED = auto()
    OVER_LIMIT = auto()
    DNS_FAILED = auto()
    CONNECT_FAILED = auto()
    REMOTE_UNTRUSTED = auto()
    NO_CERTIFICATE = auto()
    CLIENT_REJECTED = auto()
    BAD_HTTP = auto()
    CREDENTIAL_ECHOED = auto()
    TOKEN_FAILED = auto()
    LOGIN_FAILED = auto()
    TIMEOUT = auto()
    RESET = auto()
    DRAINED = auto()


class Reason(NamedTuple):
    """Why something is refused, and the edit that would mend it."""

    cause: str
    cure: str = ""

    def __str__(self) -> str:
        return "; ".join(filter(None, self))


class Outcome(NamedTuple):
    """How a connection ended. `detail` is for the operator; only `bad_http` and `wrong_ramp` tell it."""

    result: Result
    detail: str | None = None
    alias: str | None = None  # for a connection that was refused before it had a route
    status: int | None = None  # an HTTP status that says more than the result's usual one
    hidden: bool = False  # the client hears only that there is no such alias
    orderly: bool = False  # nobody broke off, so nobody is reset
    error_code: int | None = None  # for an HTTP/2 GOAWAY
    retry_after: int | None = None  # seconds
    reason: Reason | None = None  # the detail, in its two parts
    sentence: str | None = None  # for an HTTP client, in place of the result's usual one


class Refusal(Exception):
    """A connection or a request goes no further. The keywords are Outcome's."""

    def __init__(
        self,
        result: Result,
        cause: str,
        cure: str = "",
        *,
        alias: str | None = None,
        status: int | None = None,
        retry_after: int | None = None,
    ) -> None:
        self.result, self.reason = result, Reason(cause, cure)
        self.alias, self.status, self.hidden, self.retry_after = alias, status, False, retry_after
        super().__init__(self.detail)

    @property
    def detail(self) -> str:
        return str(self.reason)

    def detached(self) -> Self:
        """Fit to be stored: its frames would keep a connection from being freed."""
        self.__context__ = None
        return self.with_traceback(None)

    @property
    def outcome(self) -> Outcome:
        return Outcome(
            self.result,
            self.detail,
            self.alias,
            self.status,
            self.hidden,
            retry_after=self.retry_after,
            reason=self.reason,
        )


class BadInput(Exception):
    """A flag, file or key that the operator gave cannot be used. The message is one line."""
