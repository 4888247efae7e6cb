"""Markup in every place that a user or a model can put text, and a walk over every page that it reaches."""

import csv
import io
from html.parser import HTMLParser

import stand_ins
from studio_process import StudioProcess, wait_until

MARKUP = "\"'><x-planted x-planted=1>`<x-planted>`{{7*191}}"
FORMULA = f"=1+1,{MARKUP}"


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.names, self.links = set(), set()
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.names |= {tag, *dict(attributes)}
        self.links |= {link for name, link in attributes if name in ("href", "hx-get") and link[:1] == "/"}


def test_names_cells_and_errors_stay_text(tmp_path):
    rows = io.StringIO()
    csv.writer(rows).writerows([["question", "answer", MARKUP], *([f"{MARKUP} {n}"] * 3 for n in range(9))])
    with StudioProcess(
        tmp_path,
        command=stand_ins.COMMAND,
        environment={"HF_HOME": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"},
    ) as studio:
        client = studio.client
        dataset = client.post("/api/datasets", files={"file": (f"{MARKUP}.csv", rows.getvalue())}).json()[
            "id"
        ]
        settings = {"name": FORMULA, "model": MARKUP, "prompt": "<x-planted>{question}"}
        recipes = [
            stand_ins.scripted(dataset, script, **settings)
            for script in ({"judged": True}, {"refuse": MARKUP})
        ]
        runs = [studio.wait_for_run(client.post("/api/runs", json=one).json()["id"])["id"] for one in recipes]
        export = client.post(f"/api/runs/{runs[0]}/exports", json={"format": "adapter"}).json()["id"]
        wait_until(lambda: client.get(f"/api/exports/{export}").json()["verified"])
        draft = client.post(f"/runs/{runs[0]}/clone").headers["Location"]

        waiting, seen, showing = (
            ["/", draft, f"/compare?run={runs[0]}&run={runs[1]}", "/runs/<x-planted>"],
            set(),
            0,
        )
        while waiting:
            if (address := waiting.pop()) in seen or address == "/new":
                continue
            seen.add(address)
            response = client.get(address, follow_redirects=True)
            assert response.status_code < 500, address
            assert response.headers["X-Content-Type-Options"] == "nosniff"
            if response.headers.get("Content-Type", "").startswith("text/html"):
                page = Page(response.text)
                assert "x-planted" not in page.names, address
                assert "`1337" not in response.text and "</code>1337" not in response.text, address
                showing += "&lt;x-planted" in response.text
                waiting += page.links
        table = list(csv.DictReader(io.StringIO(client.get(f"/api/runs/{runs[0]}/metrics.csv").text)))

    assert showing >= 10
    assert {row["run_name"] for row in table} == {"'" + FORMULA}
