"""The filters, in the order that a request passes them. Each is left out where it has nothing to do."""

from collections.abc import Callable

from egress_proxy.connection.http.exchange import Filter
from egress_proxy.connection.http.filters import (
    back_off,
    credentials,
    echo,
    hosts,
    leaving,
    log,
    names,
    rate_limit,
    rules,
    timeout,
)
from egress_proxy.connection.http.filters.site import Site

FILTERS: list[Callable[[Site], Filter | None]] = [
    log.make,
    leaving.make,
    back_off.make,  # it sees only a response that is not sent again
    hosts.make,
    names.Names,
    rules.make,
    echo.make,  # it edits a request before that is signed, and sees a response once its URLs are clean
    credentials.make,
    rate_limit.make,  # after all that can refuse, so that a refused request spends nothing
    timeout.make,
]


def filters_for(site: Site) -> list[Filter]:
    return [made for make in FILTERS if (made := make(site))]
