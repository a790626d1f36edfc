"""JSON over HTTP, with bounded concurrency, time-outs, and retries with back-off."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import requests
from requests.adapters import HTTPAdapter
from urllib3.util import Retry

from resources.errors import BadInput, CraftlineError
from resources.models.labeller import Connection
from resources.runtime.addresses import bypass_proxy_if_nearby, without_passwords

TOKEN_VARIABLE = "CRAFTLINE_TOKEN"
CONNECT_SECONDS = 10

Item = TypeVar("Item")
Reply = TypeVar("Reply")


class RequestRefused(BadInput):
    """A 4xx reply. Asking again would not help."""

    def __init__(self, message: str, status: int, field: str) -> None:
        super().__init__(message, field=field)
        self.status = status


def read_token(variable: str = TOKEN_VARIABLE) -> str | None:
    token = os.environ.get(variable, "").strip()
    if not (token.isascii() and token.isprintable()):
        raise BadInput(f"{variable} must be one line of ASCII text.", field=variable)
    return token or None


class _OneServerSession(requests.Session):
    """It sends its token, and its requests, to no server but the one that it was asked to."""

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
        old, new = str(response.request.url), str(prepared_request.url)
        if self.should_strip_auth(old, new):
            raise BadInput(
                f"{old} redirects to {without_passwords(new)}. If you trust that server, name it in {self._field}.",
                field=self._field,
            )


class JsonClient:
    def __init__(
        self, url: str, connection: Connection, field: str = "execution.server_url", variable: str = TOKEN_VARIABLE
    ) -> None:
        """`variable` holds the token."""
        self.url = url.rstrip("/")
        self._connection = connection
        self._field = field
        self._variable, self._token = variable, read_token(variable)
        # Labelling has no side effects, so a POST can be repeated. Waits are 0, 1, 2, 4... seconds.
        retry = Retry(
            total=connection.retries,
            backoff_factor=0.5,
            backoff_max=60,
            status_forcelist=(429, 500, 502, 503, 504),
            allowed_methods=None,
            raise_on_status=False,
        )
        bypass_proxy_if_nearby(url)
        self._session = _OneServerSession(self._token, field)
        self._first_contact = _OneServerSession(self._token, field)
        self._session.mount(self.url, HTTPAdapter(max_retries=retry, pool_maxsize=connection.concurrency))
        # A server that is loading is waited for, but a mistyped address should not take minutes to notice.
        self._first_contact.mount(self.url, HTTPAdapter(max_retries=retry.new(connect=min(connection.retries, 2))))

    def get(self, route: str) -> Any:
        return self._request(self._first_contact, "GET", route, None)

    def post(self, route: str, body: Any) -> Any:
        for _ in range(self._connection.retries):
            try:
                return self._request(self._session, "POST", route, body)
            except _TruncatedReply:
                continue
        return self._request(self._session, "POST", route, body)

    def map(self, ask: Callable[[Item], Reply], items: Sequence[Item]) -> list[Reply]:
        """`ask` for each item, in order, with a bounded number in flight."""
        pool = ThreadPoolExecutor(self._connection.concurrency)
        try:
            return list(pool.map(ask, items))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _request(self, session: requests.Session, method: str, route: str, body: Any) -> Any:
        address = self.url + route
        timeout = (CONNECT_SECONDS, self._connection.timeout_seconds)
        try:
            reply = session.request(method, address, json=body, timeout=timeout)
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
        if reply.status_code in (401, 403):
            raise RequestRefused(
                f"{address} refused the token. Set {self._variable}.", reply.status_code, self._variable
            )
        if not reply.ok:
            text = " ".join(reply.text.split())
            message = f"{address} answered {reply.status_code}: {self._without_token(text)[:400]}"
            if reply.status_code < 500 and reply.status_code != 429:
                raise RequestRefused(message, reply.status_code, self._field)
            raise CraftlineError(message, field=self._field)
        try:
            return reply.json() if reply.content else None
        except ValueError:
            raise CraftlineError(f"{address} did not answer in JSON. Check {self._field}.", field=self._field) from None

    def _without_token(self, text: str) -> str:
        return text.replace(self._token, "***") if self._token else text


class _TruncatedReply(CraftlineError):
    """The server went away in mid-reply, which urllib3 doesn't retry."""
