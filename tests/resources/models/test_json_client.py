import os
import socket

import pytest
from requests.utils import get_environ_proxies

from ops.execution.settings import ExecutionSettings
from ops.llm.chat.backends import load_chat_model
from ops.llm.chat.settings import ChatSettings
from pipeline.web.label_server.addresses import publishing_address, using_server
from resources.errors import BadInput, CraftlineError
from resources.home.layout import Home
from resources.models.chat_model import Question
from resources.models.json_client import JsonClient
from resources.models.labeller import Connection
from resources.models.revisions import ModelResolver
from tests.chat import chat_endpoint
from tests.proxy import behind_a_proxy, noting_server


@pytest.fixture(autouse=True)
def token(monkeypatch):
    monkeypatch.setenv("CRAFTLINE_TOKEN", "hunter2")


@pytest.fixture
def names(monkeypatch):
    """A name server for tests that only ask which way a request would go, and send none."""
    known = {"node7": "10.0.0.7", "alias.test": "127.0.1.1", "far.test": "100.200.0.1"}

    def look_up(host, *_, **__):
        if host == "unknown.test":
            raise socket.gaierror
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (known.get(host, host), 0))]

    monkeypatch.setattr(socket, "getaddrinfo", look_up)


def client_of(url):
    return JsonClient(url, Connection(retries=0))


@pytest.mark.parametrize("variable", ["http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"])
@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_a_proxy_gets_nothing_that_is_for_a_loopback_server(monkeypatch, variable, host):
    with behind_a_proxy(monkeypatch, [variable]) as proxy, noting_server() as server:
        client = client_of(f"http://{host}:{server.server_port}")
        client.get("/health")
        client.post("/labels", {})
    assert proxy.seen == []
    assert server.seen == [("/health", "Bearer hunter2"), ("/labels", "Bearer hunter2")]


@pytest.mark.parametrize(
    ("url", "uses_proxy"),
    [
        ("http://[::1]:5000", False),
        ("http://0.0.0.0:5000", False),
        ("https://alias.test", False),
        ("http://node7:5000", False),
        ("https://node7", True),
        ("http://far.test", True),
        ("https://unknown.test", True),
    ],
)
def test_the_proxy_is_kept_for_the_outside_world(monkeypatch, names, url, uses_proxy):
    with behind_a_proxy(monkeypatch):
        client_of(url)
        assert bool(get_environ_proxies(url)) == uses_proxy


def test_a_server_that_a_job_published_is_reached_directly_whatever_its_address(monkeypatch, names, tmp_path):
    home = Home(tmp_path)
    with (
        behind_a_proxy(monkeypatch),
        publishing_address(home, "study", "http://far.test:5000", "token"),
        using_server(home, "study") as url,
    ):
        assert get_environ_proxies(url) == {}


@pytest.mark.parametrize("listed", ["far.test", "*"])
def test_the_users_own_exceptions_are_kept(monkeypatch, names, listed):
    with behind_a_proxy(monkeypatch):
        monkeypatch.setenv("NO_PROXY", listed)
        client_of("http://node7")
        assert get_environ_proxies("http://far.test") == {}


def test_without_a_proxy_no_variable_changes(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    before = dict(os.environ)
    client_of("http://127.0.0.1:5000")
    assert dict(os.environ) == before


def test_a_mirror_of_the_hub_on_loopback_is_reached_directly(monkeypatch, tmp_path):
    from huggingface_hub import close_session, constants

    with behind_a_proxy(monkeypatch) as proxy, noting_server(status=404) as mirror:
        monkeypatch.setattr(constants, "ENDPOINT", mirror.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", "hunter2")
        close_session()  # its client reads the proxy's address once
        try:
            with pytest.raises(BadInput):
                ModelResolver(Home(tmp_path).models, online=True).resolve("no/model", None)
        finally:
            close_session()
    assert proxy.seen == []
    assert mirror.seen


def test_a_login_in_netrc_does_not_replace_the_token_even_after_a_redirect(monkeypatch, tmp_path):
    (tmp_path / "netrc").write_text("default login me password for-another-site")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    with noting_server(redirects={"/old": "/new"}) as server:
        client_of(server.url).post("/old", {})
    assert server.seen == [("/old", "Bearer hunter2"), ("/new", "Bearer hunter2")]


def test_a_redirect_takes_no_prompt_to_another_server():
    with (
        noting_server() as other,
        noting_server(redirects={"/labels": f"{other.url}/labels"}) as server,
        pytest.raises(BadInput, match="redirects to") as raised,
    ):
        client_of(server.url).post("/labels", {"prompt": "private"})
    assert (other.seen, raised.value.field) == ([], "execution.server_url")


def refusing_first(status):
    """An answer for `chat_endpoint`, which is an error the first time."""
    answers = iter([{"error": "Not now.", "status": status, "headers": {"Retry-After": "0.01"}}])
    return lambda _: next(answers, "Fine.")


@pytest.mark.parametrize("status", [408, 409, 429, 503, 529])
def test_a_busy_server_is_asked_again_after_a_fraction_of_a_second(status):
    with chat_endpoint(refusing_first(status)) as server:
        reply = JsonClient(server.url, Connection(retries=1)).post("/chat/completions", {})
    assert (reply["choices"][0]["message"]["content"], len(server.asked)) == ("Fine.", 2)


def test_a_server_that_is_loading_gets_every_retry_of_the_first_contact():
    with (
        noting_server(status=503, headers={"Retry-After": "0.01"}) as server,
        pytest.raises(CraftlineError, match="503"),
    ):
        JsonClient(server.url, Connection(retries=6)).get("/health")
    assert len(server.seen) == 1 + 6


@pytest.mark.parametrize(
    ("typed", "served", "wrong_tries"),
    [
        ("", "/v1", 0),
        ("/v1/", "/v1", 0),
        ("/openai", "/openai/v1", 0),
        ("/v1beta/openai/", "/v1beta/openai", 0),
        ("/api/paas/v4", "/api/paas/v4", 0),
        ("/v2/team/openai", "/v2/team/openai/v1", 1),
        ("/serving-endpoints", "/serving-endpoints", 1),
    ],
)
def test_an_endpoint_is_found_however_its_address_is_written(typed, served, wrong_tries):
    with chat_endpoint(lambda _: "Fine.", served) as server:
        url = f"http://127.0.0.1:{server.server_port}{typed}"
        model = load_chat_model("player", ChatSettings(backend="openai"), {}, ExecutionSettings(player_url=url))
        replies = [model.reply([Question("How are you?", seed, 8)])[0].text for seed in range(2)]
    assert (replies, len(server.headers)) == (["Fine."] * 2, 2 + wrong_tries)


@pytest.mark.parametrize("key", ["", "mine"])
def test_nothing_of_the_users_openai_variables_is_sent(monkeypatch, key):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "private")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "Authorization: Bearer private\nX-Gateway-Key: private")
    monkeypatch.setenv("CRAFTLINE_TOKEN", key)
    with noting_server() as other, chat_endpoint(lambda _: "Fine.") as server:
        monkeypatch.setenv("OPENAI_BASE_URL", other.url)
        client_of(server.url).post("/chat/completions", {})
    [headers] = server.headers
    assert "private" not in str(headers)
    assert (headers["Authorization"], other.seen) == ("Bearer mine" if key else None, [])


def test_a_socks_proxy_that_is_not_needed_does_no_harm(monkeypatch):
    with behind_a_proxy(monkeypatch, []) as proxy, noting_server() as server:
        monkeypatch.setenv("all_proxy", proxy.url.replace("http", "socks5"))
        assert client_of(server.url).get("/health") == {}


def test_a_server_outside_is_asked_through_the_proxy(monkeypatch):
    monkeypatch.setattr("resources.models.json_client.bypass_proxy_if_nearby", lambda url: None)  # as if it were far
    with behind_a_proxy(monkeypatch) as proxy, noting_server() as server, pytest.raises(BadInput, match="403"):
        client_of(server.url).get("/health")
    assert (proxy.seen, server.seen) == ([(f"{server.url}/health", "Bearer hunter2")], [])
