"""What the API server says of who somebody is, and of what they may read."""

from egress_proxy.model.secrets.secret import SecretId
from egress_proxy.sources.cluster.api import Api, ApiError, Json

_ACCESS_REVIEWS = "/apis/authorization.k8s.io/v1/subjectaccessreviews"


def own_username(api: Api) -> str:
    """Whose credentials these are; empty if the API server does not say."""
    try:
        review = api.request("POST", "/apis/authentication.k8s.io/v1/selfsubjectreviews", {}, {})
    except ApiError:
        return ""
    return str(review["status"]["userInfo"].get("username", ""))


def account_subject(account: str) -> Json:
    """A ServiceAccount, given as NAMESPACE:NAME, as an access review names it."""
    groups = "system:serviceaccounts", f"system:serviceaccounts:{account.partition(':')[0]}"
    return {"user": f"system:serviceaccount:{account}", "groups": [*groups, "system:authenticated"]}


async def token_subject(api: Api, token: str, audience: str) -> Json | None:
    """The subject that owns a token, or None if it is not valid for `audience`. Raises ApiError."""
    spec = {"token": token, "audiences": [audience]}
    review = await api.call("POST", "/apis/authentication.k8s.io/v1/tokenreviews", {"spec": spec})
    status = review["status"]
    if not status.get("authenticated") or audience not in status.get("audiences", ()):
        return None
    user = status["user"]
    return {"user": user["username"], **{key: user[key] for key in ("uid", "groups", "extra") if key in user}}


async def may_get(api: Api, subject: Json, url: str) -> bool:
    """Whether `subject` may get this non-resource URL. Raises ApiError."""
    spec = {**subject, "nonResourceAttributes": {"verb": "get", "path": url}}
    review = await api.call("POST", _ACCESS_REVIEWS, {"spec": spec})
    return bool(review["status"]["allowed"])


def is_granted(api: Api, account: str, secret_id: SecretId) -> bool | None:
    """None if we may not ask."""
    wanted = {"verb": "get", "resource": "secrets", **secret_id._asdict()}
    spec = {**account_subject(account), "resourceAttributes": wanted}
    try:
        review = api.request("POST", _ACCESS_REVIEWS, {"spec": spec}, {})
    except ApiError:
        return None
    return bool(review["status"]["allowed"])
