"""The ask job: an outside model answers the prompts that a run has answered, and the two are compared."""

import json
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from pathlib import Path
from random import Random

from ...data.images.marks import images_of
from ...data.records import Records
from ...errors import InputError, TuneloftError
from ...grading.calls import turn_as_text
from ...grading.graders import GradedPrompt, reward_answers
from ...grading.greedy import GreedyClient
from ...grading.pairing import pair_answers, write_rows
from ...openai_client import Endpoint, EndpointReply, RequestRefusedError, key_for
from ...protocol.job_folder import JobFolder
from ...protocol.outside import GIVEN_ANSWERS, GIVEN_VERDICT
from ...protocol.specs import AskSpec, Progress
from ...protocol.verdict import Answer, AnsweredRow, Verdict
from ..reporting import progress_reporter
from ..teach.asking import as_api_messages, instructed

KEY_VARIABLE = "OUTSIDE_API_KEY"
AT_ONCE = 4
# Room for a model that reasons first, and an end to one that never stops.
REPLY_TOKENS = 4096
# Each reply as it comes, so that a worker that is launched again does not pay for it twice.
REPLIES = Path("given", "replies.jsonl")


def run(spec: AskSpec, folder: JobFolder) -> Verdict:
    began, progress = time.monotonic(), progress_reporter(folder)
    given = Verdict.model_validate_json((folder.path / GIVEN_VERDICT).read_bytes())
    rows = [AnsweredRow(**record) for _, record in Records(folder.path / GIVEN_ANSWERS)]
    if any(images_of(row.messages) for row in rows):
        raise InputError(
            "These rows have images, and an outside model is sent only text, so it could not answer them. "
            "Compare the run with its base, or with another run."
        )
    # They are stored by their scores, so the first few would be no fair sample.
    rows.sort(key=lambda row: (row.row, row.turn or 0))
    Random(spec.recipe.seed).shuffle(rows)
    chosen = rows[: spec.answers]
    endpoint = Endpoint(url=spec.outside.url, model=spec.outside.model)
    replies, problems = _ask_all(endpoint, spec.outside.prompt, chosen, folder.path / REPLIES, progress)

    answered = [chosen[place] for place in sorted(replies)]
    questions, ours = list(map(GradedPrompt.of, answered)), [row.tuned for row in answered]
    theirs = [_as_answer(replies[place]) for place in sorted(replies)]
    if given.measure == "reward":
        reward_answers(questions, theirs, spec.recipe.rewards, seed=spec.recipe.seed)
    pairing = pair_answers(
        questions,
        theirs,
        ours,
        graders=spec.recipe.graders,
        # A verdict without a summary may be from before JSON had a measure of its own.
        measure=given.measure if given.summary or given.measure == "reward" else None,
        labels=given.labels,
        run_graders=True,
        progress=progress,
    )
    pairing.warnings += problems + given.warnings
    write_rows(folder.path, pairing.rows)
    sample = f", drawn at random from the run's {len(rows):,}" if len(chosen) < len(rows) else ""
    coverage = (
        f"{endpoint} answered {len(answered):,} of {len(chosen):,} prompts{sample}, "
        f"in up to {REPLY_TOKENS:,} tokens each. The run's answers are those that it had given already."
    )
    return pairing.verdict(coverage, time.monotonic() - began, base_name=endpoint.model)


def _ask_all(
    endpoint: Endpoint, prompt: str, rows: Sequence[AnsweredRow], kept: Path, progress: Progress
) -> tuple[dict[int, EndpointReply], list[str]]:
    """The replies by their row's place, and what the user should know of the rest."""
    replies, refusals, problems = dict(_kept_replies(kept)), Counter[str](), []
    stage, pool = f"Asking {endpoint}", ThreadPoolExecutor(AT_ONCE)
    progress(stage, len(replies), len(rows))
    with GreedyClient(endpoint, key_for(endpoint, KEY_VARIABLE)) as client, kept.open("a") as file:

        def ask(row: AnsweredRow) -> EndpointReply:
            messages = instructed(as_api_messages(row.messages), prompt)
            return client.ask(messages, max_tokens=REPLY_TOKENS, tools=row.tools or None)

        try:
            asked = {pool.submit(ask, row): place for place, row in enumerate(rows) if place not in replies}
            for request in as_completed(asked):
                try:
                    replies[asked[request]] = reply = request.result()
                except RequestRefusedError as refusal:
                    refusals[str(refusal)] += 1
                else:
                    # On a line of its own, even after one that a kill cut short.
                    print("\n" + json.dumps([asked[request], reply.model_dump()]), file=file, flush=True)
                progress(stage, len(replies) + refusals.total(), len(rows))
        except TuneloftError as error:
            if not replies:
                raise
            left = len(rows) - len(replies) - refusals.total()
            problems.append(f"Left out: {left:,} of the prompts, which got no answer. {error}")
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
    for why, _ in refusals.most_common(1):
        if not replies:
            raise InputError(f"No prompt was answered. {why}")
        problems.append(f"Left out: {refusals.total():,} of the prompts. {why}")
    if client.has_to_sample:
        problems.append(f"{endpoint} takes no temperature, so it sampled.")
    return replies, problems


def _kept_replies(path: Path) -> Iterator[tuple[int, EndpointReply]]:
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with suppress(ValueError):
            place, reply = json.loads(line)
            yield place, EndpointReply(**reply)


def _as_answer(reply: EndpointReply) -> Answer:
    text = turn_as_text(
        {"content": reply.text, "tool_calls": [{"function": call} for call in reply.tool_calls]}
    )
    return Answer(text=text, stopped=not reply.cut_off, score=0, loss=None)
