"""The webhooks' paths."""

from collections.abc import Callable, Iterator, Mapping

from egress_proxy.report.http_server import Reply, Route, Routes
from egress_proxy.sources.cluster.private_hooks import PRIVATE
from egress_proxy.webhook.admission import reviews
from egress_proxy.webhook.aliases import Aliases
from egress_proxy.webhook.pods import PodWebhook
from egress_proxy.webhook.private_paths import PrivatePaths
from egress_proxy.webhook.services import ServiceWebhook


def routes(
    aliases: Aliases, has_trust: Callable[[str], bool], refuses: bool, private: PrivatePaths | None
) -> Routes:
    pods, services = PodWebhook(aliases, has_trust), ServiceWebhook(aliases.facts, refuses)
    public = {
        "/inject": reviews("Pod", pods.admit_for_anyone if private else pods.admit),
        "/validate": reviews("Service", services.admit),
    }
    return _WithPrivate(public, private, reviews("Pod", pods.admit)) if private else public


class _WithPrivate(Mapping[str, Route]):
    """Lists only the public routes, since a 404 shows the list."""

    def __init__(self, public: Mapping[str, Route], paths: PrivatePaths, private: Route) -> None:
        self._public, self._paths, self._private = public, paths, private

    def __iter__(self) -> Iterator[str]:
        return iter(self._public)

    def __len__(self) -> int:
        return len(self._public)

    def __getitem__(self, path: str) -> Route:
        async def route(body: bytes) -> Reply:
            if await self._paths.include(path):
                return await self._private(body)
            return Reply(403, b"only the API server may ask here\n")

        return route if path.startswith(PRIVATE) else self._public[path]
