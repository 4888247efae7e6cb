"""A real server with stand-in workers, and what the cluster tests ask of it."""

import json

import stand_ins
from studio_process import StudioProcess


class ClusterStudio(StudioProcess):
    def __init__(self, home, defaults, **environment):
        super().__init__(home, command=stand_ins.COMMAND, environment=environment)
        self._defaults, self._dataset = defaults, None

    def post_run(self, script=None, processes=1, **cluster):
        if self._dataset is None:
            files = {"file": ("doubles.csv", stand_ins.ROWS)}
            self._dataset = self.client.post("/api/datasets", files=files).json()["id"]
        settings = {"processes": processes, "cluster": {**self._defaults, **cluster}}
        return self.client.post("/api/runs", json=stand_ins.scripted(self._dataset, script, **settings))

    def start_run(self, *script, **settings):
        return self.post_run(*script, **settings).raise_for_status().json()["id"]

    def ask(self, id, action):
        self.client.post(f"/api/runs/{id}/{action}").raise_for_status()

    def at_step(self, id, step):
        return self.wait_for_run(id, lambda run: (run["step"], run["status"]) == (step, "running"), 90)

    def cluster_says(self, id, words):
        return self.wait_for_run(id, lambda run: words in (run["cluster_job"] or {}).get("detail", ""), 90)

    def ended(self, id):
        return self.wait_for_run(id, seconds=90)

    def folder(self, id):
        return self.home / "jobs" / id

    def seen_by(self, id, file="environment.json"):
        return json.loads((self.folder(id) / file).read_text())

    def has_one_whole_curve(self, id):
        run, metrics = self.ended(id), self.client.get(f"/api/runs/{id}/metrics").json()
        assert run["status"] == "finished", (self.folder(id) / "worker.log").read_text()
        return [row["step"] for row in metrics] == [1, 2, 3, 4, 5, 6]
