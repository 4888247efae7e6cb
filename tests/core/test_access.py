import re

import httpx
import pytest
from studio_process import StudioProcess


@pytest.fixture
def studio(stand_in_studio):
    return stand_in_studio


@pytest.fixture
def visitor(studio):
    with httpx.Client(base_url=studio.url, trust_env=False) as client:
        yield client


def test_every_route_but_health_needs_the_token(studio, visitor):
    paths = studio.client.get("/api/openapi.json").json()["paths"]
    routes = [(method, path) for path, methods in paths.items() for method in methods]
    routes += [("get", path) for path in ("/", "/api/openapi.json", "/static/x", "/vendor/x", "/nowhere")]

    for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": "Bearer é".encode()}):
        let_in = [route for route in routes if visitor.request(*route, headers=headers).status_code != 401]
        assert let_in == [("get", "/api/health")]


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
