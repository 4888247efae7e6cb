"""Sources, specs and replies for the tests of generation."""

import json
from collections import Counter

from tuneloft.data.importing import import_file
from tuneloft.protocol.generation import rows_file
from tuneloft.protocol.job_folder import JobFolder
from tuneloft.protocol.specs import GenerateSpec
from tuneloft.recipe.generation import parse_generation
from tuneloft.worker.jobs import generate

MANUAL = "# Kettle\n\nThe kettle holds 1.7 litres.\n\n# Toaster\n\nThe toaster has {count} slots.\n"


def prompts(count):
    return [{"prompt": f"Q{n}"} for n in range(count)]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_rows(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def exchanges(rows):
    return [tuple(turn["content"] for turn in row["messages"]) for row in rows]


def echo(asked):
    return f"A{asked.prompt}"


def echoed(count):
    return [(f"Q{n}", f"AQ{n}") for n in range(count)]


def times_asked(server):
    return Counter(asked.prompt for asked in server.asked)


def pairs(*questions):
    return json.dumps({"pairs": [{"question": one, "answer": f"About {one}"} for one in questions]})


class Writing:
    """The worker's job, run in this process. `source` is a list of rows, or Markdown."""

    def __init__(self, path, source):
        self.folder, self.table = JobFolder(path / "job"), path / "table"
        self.folder.path.mkdir()
        if isinstance(source, str):
            (file := path / "manual.md").write_text(source)
        else:
            file = write_rows(path / "prompts.jsonl", source)
        self.name, self.make = file.name, "questions" if isinstance(source, str) else "answers"
        import_file(file, self.table)

    def spec(self, teacher, trial=False, **settings):
        settings = parse_generation({"source": self.name, "make": self.make, "teacher": teacher, **settings})
        kind = "generate" if settings.teacher.url else "generate_here"
        about = {"table": self.table, "source_name": self.name, "teacher": "big", "trial": trial}
        return GenerateSpec(kind=kind, settings=settings, **about)

    def run(self, server, **settings):
        self.report = generate.run(self.spec({"url": server.url, "model": "big"}, **settings), self.folder)
        return self

    @property
    def file(self):
        return rows_file(self.folder.result)

    @property
    def rows(self):
        return read_rows(self.file)

    @property
    def dropped(self):
        return {one.cause: one.count for one in self.report.dropped}

    @property
    def notes(self):
        return [event.text for event, _ in self.folder.read() if event.kind == "note"]
