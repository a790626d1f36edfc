import base64
import traceback

import pytest

from resources.errors import BadInput
from resources.home.layout import Home
from resources.tracking.mlflow_tracker import Tracker
from tests.proxy import behind_a_proxy, noting_server


@pytest.fixture(autouse=True)
def no_login(monkeypatch):
    for name in ("MLFLOW_TRACKING_USERNAME", "MLFLOW_TRACKING_PASSWORD"):
        monkeypatch.setenv(name, "")  # so that it is put back afterwards
        monkeypatch.delenv(name)


def test_a_proxy_gets_nothing_that_is_for_a_loopback_server(monkeypatch, tmp_path):
    with behind_a_proxy(monkeypatch) as proxy, noting_server() as server:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", server.url)
        monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "hunter2")
        Tracker(Home(tmp_path))
    assert proxy.seen == []
    assert {authorization for _, authorization in server.seen} == {"Bearer hunter2"}


def test_a_password_in_the_address_logs_in_and_is_in_no_later_error(monkeypatch, tmp_path):
    with noting_server() as server:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", server.url.replace("//", "//me:hunter%402@"))
        tracker = Tracker(Home(tmp_path))
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        server.RequestHandlerClass.do_GET = lambda request: None  # it hangs up from now on
        with pytest.raises(Exception, match="API request") as raised:
            tracker.registered_versions()
    assert {authorization for _, authorization in server.seen} == {f"Basic {base64.b64encode(b'me:hunter@2').decode()}"}
    assert "hunter" not in "".join(traceback.format_exception(raised.value))


def test_the_password_of_a_database_is_not_in_the_traceback(monkeypatch, tmp_path):
    address = "nosuchbase://me:hunter2@127.0.0.1/mlflow"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", address)
    with pytest.raises(BadInput) as raised:
        Tracker(Home(tmp_path))
    assert "hunter2" not in "".join(traceback.format_exception(raised.value))
