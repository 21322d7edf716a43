"""TLS to an intercepted name. It is re-encrypted as any other, under that host's own root."""

from egress_proxy.connection.connection import Connection
from egress_proxy.connection.plan import Plan
from egress_proxy.connection.stream import reencrypt
from egress_proxy.model.results import Outcome, Refusal, Result

CURE = (
    "this name is intercepted, so the client must trust its root: label the Pod egress-proxy/inject=true and "
    "recreate it; if the client pins, or carries its own roots, give it $SSL_CERT_FILE or stop intercepting"
)


async def carry(connection: Connection, plan: Plan) -> Outcome:
    try:
        outcome = await reencrypt.carry(connection, plan)
    except Refusal as refusal:
        outcome = refusal.outcome
    if outcome.result is not Result.CLIENT_REJECTED:
        return outcome
    return outcome._replace(detail=f"{outcome.reason.cause if outcome.reason else outcome.detail}; {CURE}")
