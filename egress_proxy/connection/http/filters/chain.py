"""The filters, in the order that a request passes them. Each is left out where it has nothing to do."""

from collections.abc import Callable

from egress_proxy.connection.http.exchange import Filter
from egress_proxy.connection.http.filters import credentials, echo, log, names, rate_limit, rules
from egress_proxy.connection.http.filters.site import Site

FILTERS: list[Callable[[Site], Filter | None]] = [
    log.make,
    names.Names,
    rules.make,
    echo.make,  # it edits a request before that is signed, and sees a response once its URLs are clean
    credentials.make,
    rate_limit.make,  # after all that can refuse, so that a refused request spends nothing
]


def filters_for(site: Site) -> list[Filter]:
    return [made for make in FILTERS if (made := make(site))]
