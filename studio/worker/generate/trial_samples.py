"""Answers to one prompt from the model that a recipe would start with, loaded as training loads it."""

from typing import Any, NamedTuple

from ..model.loading import load_model, restore_weights  # isort: skip (Unsloth is first)

from transformers import AutoTokenizer

from ...data.examples.mapper import Example
from ...data.examples.messages import BadRow
from ...data.images.marks import images_of
from ...data.images.store import IMAGES, ImageStore
from ...data.tokens.chat_template import ChatTemplate
from ...errors import InputError
from ...protocol.job_folder import JobFolder
from ...protocol.manifest import inherited_adapter
from ...protocol.specs import PrepareSpec, TrialSpec
from ..jobs import prepare
from ..model.memory import out_of_memory_means
from ..model.precision import DTYPES
from ..reporting import announce, progress_reporter
from ..vision.source import ImageSource, RowImage, load_image_processor
from .generator import Generator, stop_ids_of, text_of
from .requests import GenerationRequest, Sampling


class Samples(NamedTuple):
    texts: list[str]
    ids: list[list[int]]
    notes: list[str]


@out_of_memory_means(
    "The GPU ran out of memory. Lower num_generations or max_completion_length, or use QLoRA."
)
def write_samples(spec: TrialSpec, example: Example, folder: JobFolder) -> Samples:
    recipe = spec.recipe.model_copy(update={"processes": 1, "parallelism": "auto", "cluster": None})
    prepared = prepare.run(PrepareSpec(recipe=recipe, table=spec.table, for_training=True), folder)
    tokenizer = AutoTokenizer.from_pretrained(
        folder.data / "tokenizer", trust_remote_code=recipe.trust_remote_code
    )
    prompt, images = _prompt_of(example, tokenizer, spec, folder)
    if len(prompt) > prepared.audit.max_length:
        raise InputError(f"Row {example.row:,} is longer than max_length. Choose another row, or raise that.")

    announce(folder, f"Loading {prepared.model.name}")
    inherited = inherited_adapter(recipe, folder)
    model = load_model(recipe, prepared, inherited.token_ids if inherited else prepared.audit.new_token_ids)
    if inherited:
        restore_weights(model, folder.start)

    stops, notes = stop_ids_of(model, prepared.audit.stop_token_ids), list[str]()
    generator = Generator(model, DTYPES[prepared.plan.execution.precision], stops, notes.append)
    limit, progress = recipe.max_completion_length, progress_reporter(folder)
    written: dict[GenerationRequest, list[int]] = {
        GenerationRequest(prompt, limit, Sampling(recipe.temperature), images=images): []
        for _ in range(recipe.num_generations)
    }
    for events in generator.scheduler(len(written), len(prompt) + limit).finish(list(written)):
        for event in events:
            assert event.token is not None
            written[event.request].append(event.token)
        progress("Writing samples", max(map(len, written.values())), limit)
    answers = list(written.values())
    if cut_off := sum(ids[-1] not in stops for ids in answers):
        notes.append(
            f"{cut_off} of the {len(answers)} samples were cut off at the answer length, {limit:,} tokens."
        )
    return Samples([text_of(tokenizer, ids, stops) for ids in answers], answers, notes)


def _prompt_of(
    example: Example, tokenizer: Any, spec: TrialSpec, folder: JobFolder
) -> tuple[list[int], tuple[RowImage, ...]]:
    messages = example.data["messages"]
    try:
        template = ChatTemplate(tokenizer)
        text = template.request(messages, example.data.get("tools"))
    except BadRow as refusal:
        raise InputError(f"Row {example.row:,}: {refusal} Choose another row.") from None
    ids = tokenizer.encode(text, add_special_tokens=False)
    if not (template.sight and (images := images_of(messages))):
        return ids, ()
    # The table's own, since `max_rows` may have left this row out of the prepared folder.
    store, processor = ImageStore(spec.table / IMAGES), load_image_processor(folder.data / "tokenizer")
    return ids, ImageSource(store.open, processor).of(template.sight.spans(tokenizer, ids, images))
