"""What a tokenizer or a template would lose is put right, or else it is in a finding."""

import json
import shutil
from pathlib import Path

import pytest
from data_helpers import (
    Prepared,
    assistant,
    byte_model,
    call,
    exchange,
    load_tokenizer,
    save_tokenizer,
    system,
    trl_template,
    user,
)
from tokenizers import Tokenizer, normalizers

from tuneloft.errors import InputError

REPORTED = Path(__file__).parents[1] / "reported"
EXPECTED = json.loads((REPORTED / "expected.json").read_bytes())
# As Mistral's does, it refuses any id but one of nine letters or digits.
SHORT_IDS = """
{%- macro checked(id) %}
    {{- id if id and id | length == 9 and id.isalnum() else raise_exception('Bad id') }}
{%- endmacro %}
{{- tools | tojson if tools else '' }}
{%- for turn in messages %}
    {{- turn.content }}{{ ' for ' + checked(turn.tool_call_id) if turn.role == 'tool' else '' }}
    {%- for call in turn.tool_calls or [] %}
        {{- call.function | tojson }} as {{ checked(call.id) }};
    {%- endfor %}
    {{- '<|end|>' if turn.role == 'assistant' else '<|turn|>' }}
{%- endfor %}"""


def reported(name):
    return [json.loads(line) for line in (REPORTED / f"{name}.jsonl").read_text().splitlines()]


@pytest.fixture
def through(tmp_path_factory):
    def prepare(template, rows, **settings):
        scratch = tmp_path_factory.mktemp("rows")
        model = byte_model(scratch / "model", template if "{" in template else trl_template(template))
        return Prepared(scratch, model, rows, **{"max_length": 8000, "may_be_empty": True, **settings})

    return prepare


@pytest.mark.parametrize(
    ("case", "finding", "lost"),
    [
        ("text_beside_call", "text_left_out", "Let me look that up."),
        ("tools_left_out", "tools_left_out", "Next high tide."),
        ("turn_left_out", "refused", "2 rakes, 1 hoe"),
    ],
)
def test_a_reported_loss_is_listed_with_a_template_that_mends_it(case, finding, lost, through):
    template = Path(EXPECTED[f"{case}.jsonl"]["template"]).stem
    prepared = through(template, reported(case))
    assert prepared.found() == {finding: [1]}
    assert lost not in "".join(prepared.texts())

    mended = through(template, reported(case), **prepared.audit.findings[0].fix)
    assert mended.found() == {}
    assert lost in mended.texts()[0]


def test_reasoning_needs_no_opening_tag(through):
    prepared = through("deepseek_r1_distill", reported("reasoning_lost"))
    assert prepared.trained_texts() == ["Try 7: 7 times 13 is 91.\n</think>\n\nNo.<｜end▁of▁sentence｜>"]
    assert prepared.found() == {}


def test_any_special_token_is_removed_from_an_answers_end_or_skips_its_row(prepare):
    rows = [
        {"question": "Why?", "answer": "See <issue_start> here."},
        {"question": "A<|endoftext|>", "answer": "B"},
    ]
    prepared = prepare(reported("other_stop") + rows)
    assert prepared.trained_texts() == ["A hazel.<|im_end|>", "Flax.<|im_end|>"]
    assert prepared.found() == {"control_tokens": [3, 4]}


def test_calls_get_the_ids_that_a_template_wants_and_results_keep_their_calls(through):
    calls = [call("tide", port=port) | {"id": f"call_{port}"} for port in ("Hull", "Leith")]
    results = [
        {"role": "tool", "content": f"at {port}", "tool_call_id": f"call_{port}"}
        for port in ("Leith", "Hull")
    ]
    crossed = {"messages": [user("Tides?"), assistant("", tool_calls=calls), *results, assistant("Soon.")]}
    prepared = through(SHORT_IDS, [*reported("calls_refused"), crossed])
    assert prepared.found() == {}
    first, second = prepared.texts()
    assert f"14:05 for {first.partition(' as ')[2][:9]}" in first
    ids = {port: second.partition(f'"{port}"}}}} as ')[2][:9] for port in ("Hull", "Leith")}
    assert ids["Hull"] != ids["Leith"]
    assert all(f"at {port} for {id}" in second for port, id in ids.items())


@pytest.mark.parametrize("template", ["deepseekv3", "deepseek_r1_distill"])
def test_calls_get_their_arguments_as_text_where_a_template_wants_that(template, through):
    prepared = through(template, reported("calls_refused"))
    assert 'tide\n```json\n{"port": "Hull"}\n```' in prepared.trained_texts()[0]
    assert prepared.found() == {"tools_left_out": [1], "split": [1]}


def test_a_tokenizer_under_the_wrong_name_keeps_its_spaces_and_is_saved_right(smol, tmp_path):
    model = shutil.copytree(smol, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors", "onnx"))
    config = json.loads((model / "tokenizer_config.json").read_bytes())
    (model / "tokenizer_config.json").write_text(
        json.dumps(config | {"tokenizer_class": "LlamaTokenizerFast"})
    )
    rows = reported("spaces_lost")

    prepared = Prepared(tmp_path, model, rows)

    assert prepared.trained_texts() == [row["answer"] + "<|im_end|>" for row in rows]
    described = Tokenizer.from_file(str(model / "tokenizer.json"))
    right = [described.encode(text).ids for text in prepared.texts()]
    assert [ids.tolist() for ids, _ in prepared.train] == right
    # A merged export has the model's config beside the saved tokenizer.
    export = shutil.copytree(prepared.folder / "tokenizer", tmp_path / "export")
    shutil.copy(model / "config.json", export)
    assert load_tokenizer(export)(prepared.texts())["input_ids"] == right
    assert prepared.found() == {}


@pytest.mark.parametrize("task", ["sft", "text", "grpo"])
def test_text_that_the_tokenizer_changes_is_listed(task, tmp_path):
    template = trl_template("qwen2_5")
    backend = Tokenizer.from_file(str(byte_model(tmp_path / "bytes", template) / "tokenizer.json"))
    backend.normalizer = normalizers.NFKC()
    backend.save(str(tmp_path / "tokenizer.json"))
    model = save_tokenizer(tmp_path / "model", tmp_path, template)
    rows = [{"prompt": prompt, "completion": "Yes."} for prompt in ("Is x2 even?", "Is x² even?")]
    rewards = {"rewards": ["exact_match"]} if task == "grpo" else {}

    prepared = Prepared(tmp_path, model, rows, task=task, prompt="{prompt} {completion}", **rewards)

    assert prepared.found() == {"altered": [2]}
    assert "x²" in prepared.audit.findings[0].text


def test_a_lost_turn_is_noticed_though_its_words_are_elsewhere_in_the_row(through):
    turns = [
        user("Is it Hull?"),
        assistant("Checking."),
        {"role": "tool", "content": "Hull"},
        assistant("Yes."),
    ]
    assert through("phi3_5", [{"messages": turns}]).found() == {"refused": [1]}


def test_a_later_system_turn_and_text_before_a_thought_are_noticed(through):
    later = {
        "messages": [*exchange("A?", "B.")["messages"], system("Now shout."), user("C?"), assistant("D.")]
    }
    assert through("gptoss", [later]).found() == {"refused": [1]}
    assert through("qwen3", [exchange("A?", "Well. <think>Hm.</think> B.")]).found() == {"text_left_out": [1]}


@pytest.mark.parametrize(
    ("task", "row"),
    [
        ("dpo", {"prompt": "Tide?", "chosen": "Soon.", "rejected": "No."}),
        ("grpo", {"prompt": "Tide?", "answer": "Soon."}),
    ],
)
def test_pairs_and_prompts_are_checked_too(task, row, through):
    rewards = {"rewards": ["exact_match"]} if task == "grpo" else {}
    rows = [row | {"prompt": "Time?"}, row | {"tools": reported("tools_left_out")[0]["tools"]}]
    prepared = through("gemma3", rows, task=task, **rewards)
    assert prepared.found() == {"tools_left_out": [2]}
    assert prepared.audit.findings[0].fix == {"chat_template": "qwen2.5"}


def test_a_column_that_is_not_used_is_listed_with_the_rows_that_fill_it(through):
    rows = [
        {"question": f"{n}?", "answer": "Yes.", "hint": hint} for n, hint in enumerate(["", "Think.", None])
    ]
    prepared = through("qwen2_5", rows)
    assert prepared.found() == {"unused_columns": [2]}
    assert 'The column "hint" is not used.' in prepared.audit.findings[0].text
    assert (prepared.audit.notes, prepared.audit.other_notes) == (['The column "hint" is not used.'], [])


def test_a_refusal_of_every_row_names_a_template_that_takes_them(through):
    with pytest.raises(InputError, match=r"leaves a tool's result out.*`chat_template: qwen2\.5`"):
        through("phi3_5", reported("turn_left_out"), may_be_empty=False)


@pytest.mark.parametrize(
    ("train_on", "learnt"),
    [("answers", "BF"), ("last_answer", "F"), ("everything", "ABCEF")],
)
def test_train_on_chooses_the_turns_and_never_takes_one_marked_as_context(train_on, learnt, through):
    turns = [user("A1"), assistant("B1"), user("C1"), assistant("D1", weight=0), user("E1"), assistant("F1")]
    prepared = through("qwen2_5", [{"messages": turns}], train_on=train_on)
    [text], [trained] = prepared.texts(), prepared.trained_texts()
    assert all(turn["content"] in text for turn in turns)
    assert "".join(letter for letter in "ABCDEF" if f"{letter}1" in trained) == learnt


def test_cached_tokens_are_not_reused_after_a_change_of_template_file_or_of_code(tmp_path, monkeypatch):
    model, file = byte_model(tmp_path / "model", trl_template("qwen2_5")), tmp_path / "mine.jinja"
    code = tmp_path / "package" / "data" / "encoders.py"
    code.parent.mkdir(parents=True)
    monkeypatch.setattr("tuneloft.data.prepare._PACKAGE", tmp_path / "package")

    def prepared(heading, release):
        file.write_text(heading + trl_template("qwen2_5"))
        code.write_text(release)
        return Prepared(tmp_path, model, [exchange("A?", "B.")], chat_template=str(file))

    first, same, edited, updated = map(prepared, ["One", "One", "Two", "Two"], "aaab")
    assert first.folder == same.folder != edited.folder != updated.folder
    assert edited.texts()[0].startswith("<bos>Two")
