"""A run on images, from its plan to its exports and its answers."""

import json
import shutil

import pytest
from export_tools import llama_cpp_folder, run_job
from tiny_models import rewriting
from vision_models import data_url, swatch, swatch_rows, write_vision_model
from worker_jobs import CLOSE, Job, evaluate, in_one_process, in_process

from tuneloft.errors import InputError
from tuneloft.protocol.chat import Question, UntrainedModel
from tuneloft.protocol.job_folder import JobFolder
from tuneloft.protocol.specs import ExportSpec, TrialSpec
from tuneloft.recipe import Recipe

SETTINGS = {"rows": swatch_rows(), "max_image_size": 64, "holdout": 0.2, "suspect_rows": 4}
LEARNING = {"max_steps": 45, "batch_size": 8, "learning_rate": 0.005, "warmup": 0, "schedule": "constant"}


@pytest.fixture(scope="module")
def model(small_tokenizer, tmp_path_factory):
    return in_one_process(_write_model, tmp_path_factory.mktemp("sees"), small_tokenizer)


def _write_model(folder, tokenizer_folder):
    with rewriting(write_vision_model("idefics3", folder, tokenizer_folder)) as weights:
        # Or no adapter could make it sure of a token.
        weights["model.text_model.norm.weight"] *= 3
    return folder


def train(folder, model, **settings):
    return in_one_process(Job.train, Job(folder, model, **SETTINGS | settings))


@pytest.fixture(scope="module")
def trained(model, tmp_path_factory):
    return train(tmp_path_factory.mktemp("run"), model, verdict_answers=8, **LEARNING)


def test_it_learns_what_only_the_images_say(trained):
    assert trained.engine["name"] == "tuned"
    assert "On a row with an image" in trained.engine["reason"]
    assert (trained.verdict["base"]["exact_match"], trained.verdict["tuned"]["exact_match"]) == (0, 1)
    assert "reads each image once" in " ".join(note.text for note in trained.prepared.plan.notes)
    assert not (trained.folder.path / "features").exists()


def test_the_stock_path_with_little_disk_takes_the_same_steps(trained, model, tmp_path):
    job = train(tmp_path, model, **LEARNING | {"max_steps": 3}, engine="stock", image_cache_gb=2e-5)

    assert job.curve() == pytest.approx(trained.curve()[:3], rel=CLOSE)
    assert "again at every use" not in job.notes
    assert {"image_cache_gb": 1} in [note.fix for note in job.prepared.plan.notes]


@pytest.mark.parametrize("format", ["adapter", "merged"])
def test_an_export_has_the_runs_processor_and_none_of_its_images(trained, format, tmp_path):
    assert in_one_process(trained.export, format, out := tmp_path / "out") == []
    assert json.loads((out / "processor_config.json").read_bytes())["image_processor"]["size"] == {
        "longest_edge": 64
    }
    assert all(path.is_file() for path in out.iterdir())


def take_the_bases_processor(out, base):
    shutil.copyfile(base / "processor_config.json", out / "processor_config.json")


def turn_colours_round(out, base):
    settings = json.loads((path := out / "processor_config.json").read_bytes())
    settings["image_processor"]["image_std"] = [-0.5] * 3
    path.write_text(json.dumps(settings))


@pytest.mark.parametrize(
    ("damage", "check"),
    [(take_the_bases_processor, "Processor"), (turn_colours_round, "Matches it on rows with images")],
)
def test_an_export_that_sees_otherwise_fails_its_check(trained, damage, check, tmp_path):
    assert in_one_process(trained.export, "adapter", tmp_path / "out", damage) == [check]


@pytest.mark.slow
def test_a_gguf_comes_with_its_projector_and_is_tried_on_images(smol, tmp_path):
    trained = train(tmp_path / "run", in_one_process(_write_model, tmp_path / "model", smol), **LEARNING)
    spec = ExportSpec(source=trained.folder.result, format="gguf", quantisation="f16")
    report = in_process(run_job, tmp_path / "job", spec, {"TUNELOFT_LLAMA_CPP": str(llama_cpp_folder())})

    checks = {check["name"]: check for check in report["result"]["checks"]}
    assert "that the trained model is sure of" in checks["Matches it on rows with images"]["detail"]
    assert report["result"]["verified"], checks
    assert (tmp_path / "job/result/mmproj-f16.gguf").is_file()


def test_train_vision_adapts_the_tower_and_merges_it(model, tmp_path):
    from safetensors.numpy import load_file

    job = train(tmp_path, model, train_vision=True, max_steps=2)

    assert (job.engine["name"], "vision tower" in job.engine["reason"]) == ("stock", True)
    saved = load_file(job.folder.result / "adapter_model.safetensors")
    moved = {name.split(".")[3] for name, weight in saved.items() if "lora_B" in name and weight.any()}
    assert moved == {"vision_model", "connector", "text_model"}
    assert in_one_process(job.export, "merged", tmp_path / "out") == []


def test_a_later_evaluation_looks_at_its_own_images(trained, tmp_path):
    (file := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, swatch_rows(46)[42:46])))

    verdict = in_one_process(evaluate, trained.folder.result, file, tmp_path)["finished"][0]["result"]

    assert (verdict["answered"], verdict["tuned"]["exact_match"]) == (4, 1)


@pytest.mark.slow
def test_samples_for_the_graders_are_written_with_the_image_in_sight(trained, tmp_path):
    settings = {"start_from": "earlier", "graders": ["exact_match"], "temperature": 0.05}
    recipe = Recipe.model_validate(trained.recipe.model_dump() | settings | {"max_completion_length": 4})
    table, reports = trained.folder.path.parent / "table", []
    for position in (0, 1):
        shutil.copytree(trained.folder.result, JobFolder(job := tmp_path / f"trial-{position}").start)
        spec = TrialSpec(kind="sample", recipe=recipe, table=table, position=position)
        reports.append(in_process(run_job, job, spec, {})["result"])

    assert reports[0]["answer"] != reports[1]["answer"]
    for report in reports:
        assert [one["text"] for one in report["texts"]] == [report["answer"]] * 2


def test_a_chat_answers_by_the_image_that_it_is_sent(trained, model, tiny_model):
    red, blue, result = data_url(swatch(51)), data_url(swatch(52)), trained.folder.result
    asked = [
        (result, red, "Which colour?"),
        (result, blue, "Which colour?"),
        (result, red[:-40], "Which colour?"),
        (result, red, "<image>"),
        (UntrainedModel(name=str(tiny_model)), red, "Which colour?"),
        (UntrainedModel(name=str(model)), red, "Which colour?"),
    ]

    *answers, damaged, doubled, blind, untrained = in_one_process(_ask, asked)

    assert answers == ["red", "blue"]
    assert damaged.startswith("Refused: The image is damaged")
    assert doubled.startswith("Refused: ") and "image" in doubled
    assert "cannot take images" in blind
    assert untrained and not untrained.startswith("Refused")


def _ask(asked):
    from tuneloft.worker.generate.chat import ChatSession

    session, answers = ChatSession(), []
    for source, url, text in asked:
        parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": text}]
        messages = [{"role": "user", "content": parts}]
        question = Question(source=source, tuned=True, messages=messages, temperature=0, max_tokens=4)
        try:
            answers.append("".join(one.text for one in session.answer(question) if one.kind == "text"))
        except InputError as refusal:
            answers.append(f"Refused: {refusal}")
    return answers


@pytest.mark.parametrize(
    ("role", "urls", "problem"),
    [
        ("user", ["photo.png"], "fetches no address"),
        ("assistant", ["data:image/png;base64,AA"], "role user"),
        ("user", ["data:image/png;base64,AA"] * 17, "over 16 images"),
    ],
)
def test_an_image_that_cannot_be_taken_is_refused_before_any_model_is_loaded(role, urls, problem, tmp_path):
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]

    with pytest.raises(ValueError, match=problem):
        Question(source=tmp_path, tuned=True, messages=[{"role": role, "content": parts}])
