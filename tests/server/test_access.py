import re
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import quote

import httpx
import psutil
import pytest
from fastapi.routing import iter_route_contexts
from stand_ins import scripted
from studio_process import StudioProcess, wait_until

from tuneloft.home import Home
from tuneloft.server.app import create_app


@pytest.fixture
def studio(stand_in_studio):
    return stand_in_studio


@pytest.fixture
def visitor(studio):
    with httpx.Client(base_url=studio.url, trust_env=False) as client:
        yield client


@pytest.fixture
def routes(store):
    """The method and path of every route: the API's, the pages' and the static files'."""
    found = [
        (method, route.path_format)
        for route in iter_route_contexts(create_app(store).routes)
        for method in sorted(route.methods or ["GET"])
    ]
    assert {("GET", "/"), ("GET", "/static/{path}"), ("GET", "/api/runs/{id}/events")} <= set(found)
    return found


@pytest.mark.parametrize("authorization", [b"", b"Bearer", b"Bearer wrong", "Bearer é".encode()])
def test_every_route_but_health_needs_the_token(visitor, routes, authorization):
    headers = {"Authorization": authorization}

    let_in = [route for route in routes if visitor.request(*route, headers=headers).status_code != 401]

    assert let_in == [("GET", "/api/health")]


def test_the_chat_key_opens_only_chat(studio, visitor, routes, monkeypatch):
    monkeypatch.setenv("TUNELOFT_TOKEN", studio.token)
    headers = {"Authorization": f"Bearer {Home(studio.home, studio.home).chat_key()}"}

    let_in = {
        path for method, path in routes if visitor.request(method, path, headers=headers).status_code != 401
    }

    assert let_in == {
        "/api/health",
        "/v1/models",
        "/v1/models/{model}",
        "/v1/chat/completions",
        "/v1/completions",
    }
    assert send_as_typed(studio, "GET", "/v1/../api/runs", headers)[0] == 404


def test_no_route_answers_another_site_or_name(studio, routes):
    for headers, status in (({"Origin": "https://other.invalid"}, 403), ({"Host": "other.invalid"}, 400)):
        assert {studio.client.request(*route, headers=headers).status_code for route in routes} == {status}


def test_it_listens_on_loopback_alone(studio):
    sockets = psutil.Process(studio.process.pid).net_connections()

    assert [one.laddr.ip for one in sockets if one.status == psutil.CONN_LISTEN] == ["127.0.0.1"]


def send_as_typed(studio, method, path, headers):
    """httpx would tidy the dots out of a path."""
    with closing(HTTPConnection("127.0.0.1", studio.port)) as connection:
        connection.request(method, path, headers=headers)
        response = connection.getresponse()
        return response.status, response.read()


def test_no_path_leaves_its_folder(studio, routes, tmp_path):
    (tmp_path / "outside").mkdir()
    (outside := tmp_path / "outside" / "diary.json").write_text("private words")
    run = studio.wait_for_run(studio.client.post("/api/runs", json=scripted(studio.dataset)).json()["id"])
    export = studio.client.post(f"/api/runs/{run['id']}/exports", json={"format": "adapter"}).json()["id"]
    wait_until(lambda: studio.client.get(f"/api/exports/{export}").json()["verified"])
    routes = [*routes, ("GET", f"/api/exports/{export}/files/{{name}}")]
    climbs = [climb + str(place) for climb in ("", "../" * 30) for place in (outside, outside.parent)]
    headers = {"Authorization": f"Bearer {studio.token}"}

    for method, route in (route for route in routes if "{" in route[1]):
        for climb in (*climbs[::2], quote(climbs[2], safe=""), quote(climbs[3], safe="")):
            status, body = send_as_typed(studio, method, re.sub(r"{\w+}", climb, route), headers)
            assert 400 <= status < 500, (method, route, climb)
            assert b"private words" not in body
    assert outside.read_text() == "private words"


def test_a_visitor_is_told_how_to_sign_in(studio, visitor):
    for address in ("/", "/?token=wrong"):
        page = visitor.get(address)
        assert page.status_code == 401
        assert "tuneloft token" in page.text
    assert not visitor.cookies
    assert visitor.get("/api/runs", params={"token": studio.token}).status_code == 401


def test_the_link_signs_in_and_leaves_no_token_behind(studio, visitor):
    response = visitor.get(f"/runs?token={studio.token}&page=2")

    assert (response.status_code, response.headers["Location"]) == (303, "/runs?page=2")
    cookie = response.headers["Set-Cookie"]
    assert "HttpOnly" in cookie
    assert "SameSite=lax" in cookie
    assert studio.token not in cookie
    assert visitor.get("/api/runs").status_code == 200
    assert studio.output.read_text().count(studio.token) == 1


def test_the_link_never_leads_to_another_site(studio, visitor):
    for path in ("//other.invalid/", "/%5Cother.invalid/", "/%09/other.invalid/"):
        location = visitor.get(f"{studio.url}{path}?token={studio.token}").headers["Location"]
        assert re.match(r"/[\w%]", location)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:9000", "Origin": "http://localhost:9000"}, 200),
        ({"Host": "[::1]:9000"}, 200),
        ({"Host": "other.invalid"}, 400),
        ({"Host": "localhost.other.invalid"}, 400),
        ({"Host": "["}, 400),
        ({"Origin": "https://other.invalid"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_host_and_origin_are_checked(studio, headers, status):
    assert studio.client.get("/api/runs", headers=headers).status_code == status


def test_pages_are_confined_to_this_host(studio, visitor):
    for response in (studio.client.get("/", follow_redirects=True), visitor.get("/")):
        policy = response.headers["Content-Security-Policy"]
        assert "default-src 'self'" in policy
        assert "unsafe" not in policy
    assert "no-cache" in studio.client.get("/static/app.js").raise_for_status().headers["Cache-Control"]
    missing = studio.client.get("/docs")
    assert missing.status_code == 404
    assert missing.headers["Content-Type"].startswith("text/html")


def test_it_works_behind_a_proxy_under_a_prefix(tmp_path):
    with StudioProcess(tmp_path, "--root-path", "tools/loft/", "--allow-host", "ml.invalid") as studio:
        proxied = {"Host": "ml.invalid", "Origin": "https://ml.invalid", "X-Forwarded-Proto": "https"}
        signed_in = studio.client.get("/", params={"token": studio.token}, headers=proxied)
        page = studio.client.get("/", headers=proxied).text
        addresses = re.findall(r'(?:href|src)="(/[^"]*)"', page)

        assert signed_in.headers["Location"] == "/tools/loft/"
        assert "Path=/tools/loft;" in signed_in.headers["Set-Cookie"]
        assert "Secure" in signed_in.headers["Set-Cookie"]
        assert all(address.startswith("/tools/loft/") for address in addresses)
        style = next(address for address in addresses if "/static/" in address)
        assert studio.client.get(style.removeprefix("/tools/loft")).status_code == 200
        assert studio.client.get("/api/runs/nothing").json()["detail"].startswith("No run")
