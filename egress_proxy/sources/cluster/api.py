"""Raw JSON to and from the API server.

The `kubernetes` package supplies what is hard: kubeconfig files, credential plug-ins, TLS and token
rotation. Its models are not used, because they cost far more time and memory than the JSON does.
"""

import json
import random
import re
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlencode

import msgspec
import trio
import urllib3

from egress_proxy.model.results import BadInput
from egress_proxy.sources.cluster import transport
from egress_proxy.sources.cluster.impersonation import impersonation

TIMEOUT = 10.0  # seconds of silence, for anything but a watch; the client has no limit of its own
LONGEST_RETRY_AFTER = 32  # seconds; the most that API Priority and Fairness asks for
THROTTLED = 45.0  # seconds of waiting on 429s, after which one request has failed
THREADS = 64  # for a ramp's 32 open certificate requests, its watches and its readers of Secrets
USER_AGENT = "egress-proxy"  # and so the manager of each field that we write

Json = dict[str, Any]
T = TypeVar("T")

_threads = trio.lowlevel.RunVar[trio.CapacityLimiter | None]("API threads", None)


class ApiError(Exception):
    """`status` is the HTTP status, or 0 if there was no answer."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"{status} {message}" if status else message)
        self.status = status


class _Throttled(ApiError):
    """A 429. The server has not acted on the request, so a write too may be sent again."""

    def __init__(self, message: str, retry_after: str) -> None:
        super().__init__(429, message)
        seconds = int(retry_after) if retry_after.isdecimal() else 1
        self.pause = min(max(seconds, 1), LONGEST_RETRY_AFTER) * random.uniform(1, 1.2)


class _Retries:
    def __init__(self) -> None:
        self._waited = 0.0

    def pause_after(self, error: _Throttled) -> float:
        if self._waited >= THROTTLED:
            raise error
        self._waited += error.pause
        return error.pause


async def in_thread(function: Callable[[], T]) -> T:
    """The thread is abandoned on cancellation, so a blocked call never delays an exit.

    It is not one of Trio's shared threads, which /metrics needs while the API server hangs.
    """
    if not (threads := _threads.get()):
        _threads.set(threads := trio.CapacityLimiter(THREADS))
    return await trio.to_thread.run_sync(function, abandon_on_cancel=True, limiter=threads)


class Api:
    def __init__(self, kubeconfig: Path | None) -> None:
        """Without a kubeconfig, the cluster that this runs in."""
        self._kubeconfig = kubeconfig
        self._log_in()

    def _log_in(self) -> None:
        from kubernetes import client, config  # slow to import, and not needed with --aliases

        settings, acting_as = client.Configuration(), urllib3.HTTPHeaderDict()
        try:
            if self._kubeconfig:
                config.load_kube_config(str(self._kubeconfig), client_configuration=settings)
                acting_as = impersonation(self._kubeconfig)
            else:
                config.load_incluster_config(settings)
            settings.connection_pool_maxsize = 32
            api_client = client.ApiClient(settings)
            transport.configure(api_client.rest_client.pool_manager)
            self._settings, self._client, self._acting_as = settings, api_client, acting_as
        except Exception as error:  # it raises whatever a malformed file happens to cause
            cause = " ".join(str(error).split())
            raise BadInput(f"{self._kubeconfig or 'in-cluster credentials'}: not usable: {cause}") from None

    async def call(self, method: str, path: str, body: object = None, **query: object) -> Json:
        """Waits out a 429 without a thread, so a caller that is cancelled sends nothing more."""
        retries = _Retries()
        while True:
            try:
                return await in_thread(partial(self._request_once, method, path, body, query, Json))
            except _Throttled as error:
                await trio.sleep(retries.pause_after(error))

    def request(
        self, method: str, path: str, body: object, query: Mapping[str, object], shape: Any = Json
    ) -> Json:
        """A TypedDict as `shape` skips every other field, which is several times faster than parsing it."""
        retries = _Retries()
        while True:
            try:
                return self._request_once(method, path, body, query, shape)
            except _Throttled as error:
                time.sleep(retries.pause_after(error))

    def stream(self, path: str, query: Mapping[str, object], silence: float) -> Iterator[list[Json]]:
        """A watch's events, in the batches that they arrive in."""
        retries = _Retries()
        while True:
            try:
                with self._open("GET", path, None, query, silence) as response:
                    yield []  # the server has answered
                    rest = b""
                    while data := response.read1(1 << 18):
                        *lines, rest = (rest + data).split(b"\n")
                        yield [json.loads(line) for line in lines if line]
                return
            except _Throttled as error:
                time.sleep(retries.pause_after(error))

    def forward_port(self, namespace: str, pod: str, port: int) -> socket.socket:
        """A connection to the Pod's port, as `kubectl port-forward` makes one."""
        from kubernetes.stream.ws_client import portforward_call

        if self._acting_as:  # the package would leave that out, and so use wider rights
            raise ApiError(0, "a port cannot be forwarded with a kubeconfig that has `as`")
        url = f"{self._settings.host}/api/v1/namespaces/{namespace}/pods/{pod}/portforward"
        headers = {each["key"]: each["value"] for each in self._settings.auth_settings().values()}
        headers["sec-websocket-protocol"] = "v4.channel.k8s.io"
        query = [("ports", str(port))]
        call = partial(portforward_call, self._settings, "GET", url, query_params=query, headers=headers)

        async def in_time() -> Any:  # the package's handshake has no time limit, and takes none
            with trio.fail_after(TIMEOUT):
                return await in_thread(call)

        try:
            forward = trio.run(in_time)
        except trio.TooSlowError:
            raise ApiError(0, f"the API server did not forward the port within {TIMEOUT:g} s") from None
        except Exception as error:  # it raises its own, with the server's answer as text
            found = re.search(r'"message":"(.*?)","', str(error))
            raise ApiError(0, found[1].replace("\\", "") if found else " ".join(str(error).split())) from None
        connected: socket.socket = forward.socket(port)
        connected.settimeout(TIMEOUT)
        return connected

    def _request_once(
        self, method: str, path: str, body: object, query: Mapping[str, object], shape: Any
    ) -> Json:
        with self._open(method, path, body, query, TIMEOUT) as response:
            answer: Json = msgspec.json.decode(response.read(), type=shape)
            return answer

    @contextmanager
    def _open(
        self, method: str, path: str, body: object, query: Mapping[str, object], silence: float
    ) -> Iterator[urllib3.BaseHTTPResponse]:
        kind = "application/strategic-merge-patch+json" if method == "PATCH" else "application/json"
        headers = self._acting_as.copy()
        headers.update({"Accept": "application/json", "Content-Type": kind, "User-Agent": USER_AGENT})
        try:
            for setting in self._settings.auth_settings().values():  # which reloads a rotated token
                if setting["value"]:
                    headers[setting["key"]] = setting["value"]
            response = self._client.rest_client.pool_manager.request(
                method,
                f"{self._settings.host}{path}?{urlencode(query)}",
                body=None if body is None else json.dumps(body).encode(),
                headers=headers,
                timeout=urllib3.Timeout(connect=TIMEOUT, read=silence),
                retries=False,
                preload_content=False,
            )
            try:
                if response.status == 401:  # the client never reads a kubeconfig's tokenFile again
                    with suppress(BadInput):
                        self._log_in()
                if response.status == 429:
                    raise _Throttled(_message(response.read()), response.headers.get("Retry-After", ""))
                if response.status >= 300:
                    raise ApiError(response.status, _message(response.read()))
                yield response
            finally:
                response.close()
                response.release_conn()
        except (urllib3.exceptions.HTTPError, OSError, ValueError, msgspec.DecodeError) as error:
            raise ApiError(0, f"no usable answer from {self._settings.host}: {error}") from None


def _message(body: bytes) -> str:
    try:
        return str(json.loads(body)["message"])
    except (ValueError, KeyError, TypeError):
        return body[:200].decode(errors="replace").strip()
