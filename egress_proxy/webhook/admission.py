"""The AdmissionReview that both webhooks read and write."""

import json
from collections.abc import Awaitable, Callable, Sequence

from egress_proxy.model.pods.injection import Json
from egress_proxy.report.http_server import Reply

CATCH_UP = 0.3  # seconds for our watch to see an object that was applied just before the one under review


def reviews(kind: str, admit: Callable[[Json], Awaitable[Json]]) -> Callable[[bytes], Awaitable[Reply]]:
    """A route. `admit` takes the review's request, and gives its response."""

    async def route(body: bytes) -> Reply:
        try:
            request = json.loads(body)["request"]
            response = {"uid": request["uid"], **await admit(request)}
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return Reply(400, f"expected an AdmissionReview of a {kind}\n".encode())
        review = {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}
        return Reply(200, json.dumps(review).encode(), b"application/json")

    return route


def allowed(warnings: Sequence[str]) -> Json:
    return {"allowed": True, "warnings": [f"egress-proxy: {warning}" for warning in warnings[:10]]}


def refused(message: str) -> Json:
    return {"allowed": False, "status": {"code": 403, "message": message}}
