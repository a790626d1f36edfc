"""Model servers are called with JSON over HTTP, with bounded concurrency, time-outs, and retries with back-off.

Every request goes through OpenAI's own client, whatever the server. It retries a lost connection, a time-out, and the
statuses 408, 409, 429 and 500 or more, and it follows `Retry-After`.
"""

import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar
from urllib.parse import urlsplit

import httpx2
import openai
from requests.utils import get_environ_proxies, prepend_scheme_if_needed, select_proxy

from resources.errors import BadInput, CraftlineError
from resources.models.bearer_token import TOKEN_VARIABLE, read_token
from resources.models.labeller import Connection
from resources.runtime.addresses import HIDDEN, bypass_proxy_if_nearby, without_passwords

CONNECT_SECONDS = 10

_RETRIES_OF_FIRST_CONTACT = 2
_BUSY_STATUSES = (408, 409, 429)  # the client has retried these, as it has any from 500 on
_API_VERSION = re.compile(r"/v\d\w*(/|$)")  # as in /v1 or /v1beta/openai

# The client adds others from OPENAI_* variables, which are meant for OpenAI alone and may hold keys.
_HEADERS_TO_SEND = {"accept", "accept-encoding", "connection", "content-length", "content-type", "host", "user-agent"}

Item = TypeVar("Item")
Result = TypeVar("Result")


class RequestRefused(BadInput):
    """The server answered with a 4xx status, so asking again would not help."""

    def __init__(self, message: str, status: int, field: str) -> None:
        super().__init__(message, field=field)
        self.status = status


class _ServerBusy(CraftlineError):
    """The server answered, but with a status that says it may do better later."""


class JsonClient:
    """A `JsonClient` calls one server, and turns each failure into an error that says what to check.

    `field` is the setting that holds `url`, and `token_variable` is the environment variable that holds the token.
    """

    def __init__(
        self,
        url: str,
        connection: Connection,
        field: str = "execution.server_url",
        token_variable: str = TOKEN_VARIABLE,
    ) -> None:
        self.url = url.rstrip("/")
        self._connection = connection
        self._field = field
        self._token_variable = token_variable
        self._token = read_token(token_variable)

        self._client = openai.OpenAI(
            base_url=self.url,
            api_key="unused",  # or it would read OPENAI_API_KEY. `_prepare` sets the real one
            timeout=httpx2.Timeout(connection.timeout_seconds, connect=CONNECT_SECONDS),
            http_client=openai.DefaultHttpxClient(
                transport=_transport_to(url), event_hooks={"request": [self._prepare]}
            ),
        )

    def get(self, route: str) -> Any:
        """Return the JSON that a route answers with, or None for an empty reply."""
        # A GET is the first contact. A server that is loading is waited for, but a mistyped address should not take
        # minutes to notice.
        retries = self._connection.retries
        if retries > _RETRIES_OF_FIRST_CONTACT:
            with suppress(_ServerBusy):
                return self._request(route, None, _RETRIES_OF_FIRST_CONTACT)
            retries -= _RETRIES_OF_FIRST_CONTACT + 1
        return self._request(route, None, retries)

    def post(self, route: str, body: dict[str, Any]) -> Any:
        """Send JSON to a route, and return the JSON that it answers with, or None for an empty reply."""
        return self._request(route, body, self._connection.retries)

    def map(self, ask: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """Call `ask` on each item, with a bounded number in flight, and return the results in order."""
        pool = ThreadPoolExecutor(self._connection.concurrency)
        try:
            return list(pool.map(ask, items))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _request(self, route: str, body: dict[str, Any] | None, retries: int) -> Any:
        """POST the body to a route, or GET the route if there is no body."""
        address = self.url + route
        try:
            if body is None:
                response = self._client.get(route, cast_to=httpx2.Response, options={"max_retries": retries})
            else:
                response = self._client.post(
                    route, cast_to=httpx2.Response, body=body, options={"max_retries": retries}
                )
        except openai.APIStatusError as error:
            raise self._status_error(error.response, address) from None
        except openai.APIConnectionError as error:
            raise self._connection_error(error, address) from None

        try:
            return response.json() if response.content else None
        except ValueError:
            raise CraftlineError(f"{address} did not answer in JSON. Check {self._field}.", field=self._field) from None

    def _prepare(self, request: httpx2.Request) -> None:
        """Give a request this server's token and no other secret, and refuse a redirect to another server."""
        if not _is_same_server(httpx2.URL(self.url), request.url):
            raise BadInput(
                f"{self.url} redirects to {without_passwords(str(request.url))}. "
                f"If you trust that server, name it in {self._field}.",
                field=self._field,
            )
        for name in set(request.headers) - _HEADERS_TO_SEND:
            del request.headers[name]
        if self._token:
            request.headers["Authorization"] = f"Bearer {self._token}"

    def _connection_error(self, error: openai.APIConnectionError, address: str) -> CraftlineError:
        advice = f"even after retries. Check that the server is running, and {self._field}."
        if isinstance(error, openai.APITimeoutError):
            problem = f"timed out, {advice}"
        elif isinstance(error.__cause__, httpx2.RemoteProtocolError):
            problem = "broke off its reply. Check the server's log."
        elif _proxy_for(self.url):
            problem = "can't be reached through your proxy. If it needs none, add its host to no_proxy."
        else:
            problem = f"can't be reached, {advice}"
        return CraftlineError(f"{address} {problem}", field=self._field)

    def _status_error(self, response: httpx2.Response, address: str) -> CraftlineError:
        status = response.status_code
        variable = self._token_variable
        if status == 401:
            return RequestRefused(f"{address} refused the token. Set {variable}.", status, variable)

        text = " ".join(response.text.split())
        if self._token:  # a server may quote the request
            text = text.replace(self._token, HIDDEN)
        message = f"{address} answered {status}: {text[:400]}"
        if status == 403:  # it may refuse the token, or only something that was asked for
            return RequestRefused(f"{message} Check what {variable} is allowed to do.", status, variable)
        if status >= 500 or status in _BUSY_STATUSES:
            return _ServerBusy(message, field=self._field)
        return RequestRefused(message, status, self._field)


class OpenAiEndpoint:
    """An `OpenAiEndpoint` is one route of an OpenAI-compatible service, such as `/chat/completions`.

    People give a service's address with or without `/v1`, and some services have another path. So the likelier of the
    two is tried first, and the other if there is nothing there.
    """

    def __init__(self, url: str, route: str, connection: Connection, field: str, key_variable: str) -> None:
        self.client = JsonClient(url, connection, field, key_variable)
        self._field = field
        path = urlsplit(self.client.url).path
        if path.endswith("/v1"):
            self._routes = [route]
        elif _API_VERSION.search(path):
            self._routes = [route, f"/v1{route}"]
        else:
            self._routes = [f"/v1{route}", route]

    @property
    def address(self) -> str:
        """Requests go to this address."""
        return self.client.url + self._routes[0]

    def post(self, body: dict[str, Any]) -> Any:
        """Send a request, and return the JSON that the service answers with."""
        refusals = []
        for route in self._routes:
            try:
                response = self.client.post(route, body)
            except RequestRefused as refusal:
                if refusal.status != 404:
                    raise
                refusals.append(refusal.message)
            else:
                self._routes = [route]
                return response
        raise RequestRefused(" ".join(refusals), 404, self._field)


def _proxy_for(url: str) -> str | None:
    return select_proxy(url, get_environ_proxies(url))


def _transport_to(url: str) -> httpx2.HTTPTransport:
    """Make the connections to one server, through a proxy only if that server needs it.

    Left to itself, httpx would ignore ranges of addresses in `no_proxy`, and fail on a SOCKS proxy that is never used.
    """
    bypass_proxy_if_nearby(url)
    proxy = _proxy_for(url)
    return httpx2.HTTPTransport(
        proxy=prepend_scheme_if_needed(proxy, "http") if proxy else None,
        limits=httpx2.Limits(max_connections=None),  # the callers' threads are the limit
    )


def _is_same_server(named: httpx2.URL, asked: httpx2.URL) -> bool:
    """Say whether two addresses are one server's. It may move from HTTP's usual port to that of HTTPS."""
    is_upgrade = asked.scheme == "https" and asked.port is None
    return asked.host == named.host and asked.port == named.port and (asked.scheme == named.scheme or is_upgrade)
