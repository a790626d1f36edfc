"""Model servers are called with JSON over HTTP, with bounded concurrency, time-outs, and retries with back-off."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

import requests
from requests.adapters import HTTPAdapter
from urllib3.util import Retry

from resources.errors import BadInput, CraftlineError
from resources.models.labeller import Connection
from resources.runtime.addresses import HIDDEN, bypass_proxy_if_nearby, without_passwords

TOKEN_VARIABLE = "CRAFTLINE_TOKEN"
CONNECT_SECONDS = 10

Item = TypeVar("Item")
Result = TypeVar("Result")


class RequestRefused(BadInput):
    """The server answered with a 4xx status, so asking again would not help."""

    def __init__(self, message: str, status: int, field: str) -> None:
        super().__init__(message, field=field)
        self.status = status


class _TruncatedReply(CraftlineError):
    """The server went away in mid-reply, which urllib3 doesn't retry."""


def read_token(variable: str = TOKEN_VARIABLE) -> str | None:
    """Return the bearer token that an environment variable holds, or None if it is unset or empty."""
    token = os.environ.get(variable, "").strip()
    if not (token.isascii() and token.isprintable()):
        raise BadInput(f"{variable} must be one line of ASCII text.", field=variable)
    return token or None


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
        bypass_proxy_if_nearby(url)

        # Labelling has no side effects, so a POST can be repeated. Waits are 0, 1, 2, 4... seconds.
        retry = Retry(
            total=connection.retries,
            backoff_factor=0.5,
            backoff_max=60,
            status_forcelist=(429, 500, 502, 503, 504),
            allowed_methods=None,
            raise_on_status=False,
        )
        self._post_session = _OneServerSession(self._token, field)
        self._post_session.mount(self.url, HTTPAdapter(max_retries=retry, pool_maxsize=connection.concurrency))

        # A GET is the first contact. A server that is loading is waited for, but a mistyped address should not take
        # minutes to notice.
        impatient_retry = retry.new(connect=min(connection.retries, 2))
        self._get_session = _OneServerSession(self._token, field)
        self._get_session.mount(self.url, HTTPAdapter(max_retries=impatient_retry))

    def get(self, route: str) -> Any:
        """Return the JSON that a route answers with, or None for an empty reply."""
        return self._request(self._get_session, "GET", route, None)

    def post(self, route: str, body: Any) -> Any:
        """Send JSON to a route, and return the JSON that it answers with, or None for an empty reply."""
        for _ in range(self._connection.retries):
            with suppress(_TruncatedReply):
                return self._request(self._post_session, "POST", route, body)
        return self._request(self._post_session, "POST", route, body)

    def map(self, ask: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """Call `ask` on each item, with a bounded number in flight, and return the results in order."""
        pool = ThreadPoolExecutor(self._connection.concurrency)
        try:
            return list(pool.map(ask, items))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _request(self, session: requests.Session, method: str, route: str, body: Any) -> Any:
        address = self.url + route
        response = self._send(session, method, address, body)
        self._require_success(response, address)
        try:
            return response.json() if response.content else None
        except ValueError:
            raise CraftlineError(f"{address} did not answer in JSON. Check {self._field}.", field=self._field) from None

    def _send(self, session: requests.Session, method: str, address: str, body: Any) -> requests.Response:
        timeout = (CONNECT_SECONDS, self._connection.timeout_seconds)
        try:
            return session.request(method, address, json=body, timeout=timeout)
        except requests.exceptions.ChunkedEncodingError:
            raise _TruncatedReply(
                f"{address} broke off its reply. Check the server's log.", field=self._field
            ) from None
        except requests.exceptions.ProxyError:
            raise CraftlineError(
                f"{address} can't be reached through your proxy. If it needs none, add its host to no_proxy.",
                field=self._field,
            ) from None
        except requests.RequestException as error:
            cause = "timed out" if "timed out" in str(error) else "can't be reached"
            raise CraftlineError(
                f"{address} {cause}, even after retries. Check that the server is running, and {self._field}.",
                field=self._field,
            ) from None

    def _require_success(self, response: requests.Response, address: str) -> None:
        if response.ok:
            return
        status = response.status_code
        if status in (401, 403):
            variable = self._token_variable
            raise RequestRefused(f"{address} refused the token. Set {variable}.", status, variable)

        text = " ".join(response.text.split())
        if self._token:  # a server may quote the request
            text = text.replace(self._token, HIDDEN)
        message = f"{address} answered {status}: {text[:400]}"
        if status < 500 and status != 429:
            raise RequestRefused(message, status, self._field)
        raise CraftlineError(message, field=self._field)


class _OneServerSession(requests.Session):
    """A `_OneServerSession` sends its token, and its requests, to no server but the one that it was asked to."""

    def __init__(self, token: str | None, field: str) -> None:
        super().__init__()
        self._token = token
        self._field = field
        if token:
            self.auth = self._add_token  # a login in ~/.netrc would replace a plain header

    def _add_token(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        request.headers["Authorization"] = f"Bearer {self._token}"
        return request

    def rebuild_auth(self, prepared_request: requests.PreparedRequest, response: requests.Response) -> None:
        """Refuse a redirect to another server. `requests` calls this before it follows one."""
        old_url = str(response.request.url)
        new_url = str(prepared_request.url)
        if self.should_strip_auth(old_url, new_url):
            raise BadInput(
                f"{old_url} redirects to {without_passwords(new_url)}. "
                f"If you trust that server, name it in {self._field}.",
                field=self._field,
            )
