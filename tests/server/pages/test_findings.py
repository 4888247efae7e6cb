"""The audit's findings on a run's page, and the button that mends them."""

import html

import stand_ins

FINDING = {
    "kind": "text_left_out",
    "count": 23,
    "title": "Text that the chat template leaves out",
    "detail": "The rows are trained without it.",
    "level": "warning",
    "fix": {"chat_template": "qwen2.5"},
    "rows": [2, 5, 8],
    "reasons": ["It has <script>alert(1)</script>."],
}


def test_a_runs_page_lists_each_finding_and_clones_with_its_fix(scripted_studio):
    client = scripted_studio.client
    dataset = client.post("/api/datasets", files={"file": ("rows.csv", stand_ins.ROWS)}).json()["id"]
    run = client.post("/api/runs", json=stand_ins.scripted(dataset, {"findings": [FINDING]})).json()["id"]
    scripted_studio.wait_for_run(run)

    for address in (f"/runs/{run}", f"/runs/{run}/state"):
        page = client.get(address).text
        assert "<script>alert" not in page
        assert "The rows are trained without it. Rows 2, 5, 8 and 20 more." in page
        assert f'action="/runs/{run}/clone"' in page.partition('id="findings"')[2]
        assert """value='{"chat_template": "qwen2.5"}'""" in html.unescape(page)

    changes = {"changes": '{"chat_template": "qwen2.5"}'}
    review = client.post(f"/runs/{run}/clone", data=changes, follow_redirects=True).url.path
    assert "chat_template: qwen2.5" in client.get(review.replace("/review", "/settings")).text
