"""Short ways to write rows, read them back and prepare them."""

import io
import json
import re
import tempfile
from functools import cached_property
from importlib.metadata import distribution
from pathlib import Path

from tuneloft.data.audit.report import finding_rows, load_audit
from tuneloft.data.examples.mapping import Mapping
from tuneloft.data.examples.previews import write_document
from tuneloft.data.importing import import_file
from tuneloft.data.prepare import prepare_data
from tuneloft.data.table import TableFolder
from tuneloft.data.tokens.token_file import TokenFile
from tuneloft.recipe import Recipe

CASES = Path(__file__).with_name("cases")
TRL_TEMPLATES = Path(distribution("trl").locate_file("trl/chat_templates"))


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def system(content):
    return {"role": "system", "content": content}


def exchange(prompt, answer):
    return {"messages": [user(prompt), assistant(answer)]}


def call(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def save(folder, name, content):
    """Bytes as they are, text as UTF-8, and a list of rows as JSONL."""
    if isinstance(content, list):
        content = "".join(json.dumps(row) + "\n" for row in content)
    path = Path(tempfile.mkdtemp(dir=folder), name)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def show(file, **mapping):
    out = io.StringIO()
    write_document(file, Mapping(**mapping), out)
    return json.loads(out.getvalue())


def table_of(folder, content, name="rows.jsonl"):
    file = save(folder, name, content)
    import_file(file, file.parent / "table")
    return TableFolder(file.parent / "table")


class Prepared:
    """Rows prepared for a tokenizer, with nothing held out unless a test asks."""

    def __init__(
        self, scratch, model, rows, evaluation=None, context_length=None, may_be_empty=False, **settings
    ):
        mix_tables = [table_of(scratch, entry["dataset"]).path for entry in settings.get("mix", ())]
        settings["mix"] = [entry | {"dataset": "mixed"} for entry in settings.get("mix", ())]
        recipe = Recipe(model="the-model", dataset="rows", **{"holdout": 0, **settings})
        table = table_of(scratch, rows).path
        eval_table = table_of(scratch, evaluation).path if evaluation else None
        cache = scratch / "cache"
        self.folder = prepare_data(
            recipe,
            table,
            eval_table,
            model,
            context_length,
            cache,
            may_be_empty=may_be_empty,
            mix_tables=mix_tables,
        )
        self.audit = load_audit(self.folder)
        self.train = TokenFile(self.folder / "train")
        self.held_out = TokenFile(self.folder / "held_out")

    @cached_property
    def tokenizer(self):
        return load_tokenizer(self.folder / "tokenizer")

    def texts(self):
        return [self.tokenizer.decode(ids) for ids, _ in self.train]

    def trained_texts(self):
        return [self.tokenizer.decode(ids[mask]) for ids, mask in self.train]

    def found(self):
        """The row numbers of each finding."""
        keys = (finding.key for finding in self.audit.findings)
        return {key: [item.row for item in finding_rows(self.folder, key)] for key in keys}

    def held_out_examples(self):
        return [json.loads(line) for line in (self.folder / "held_out.jsonl").read_text().splitlines()]


def load_tokenizer(folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)


def save_tokenizer(folder, source, template, tokens=(), stops=None, bos=None, adds_bos=False):
    """A model folder with the source's vocabulary, and another template and special tokens."""
    from tokenizers import Tokenizer, processors
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer.from_file(str(source / "tokenizer.json"))
    backend.add_special_tokens([*tokens, *([bos] if bos else [])])
    if adds_bos:
        special = [(bos, backend.token_to_id(bos))]
        backend.post_processor = processors.TemplateProcessing(f"{bos} $A", special_tokens=special)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|endoftext|>", bos_token=bos, chat_template=template
    )
    tokenizer.save_pretrained(folder)
    if stops:
        ids = tokenizer.convert_tokens_to_ids(stops)
        (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ids}))
    return folder


def trl_template(name):
    return (TRL_TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8")


def byte_model(folder, template):
    """A token for each byte and for each of the template's markers. It loads in a moment."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: id for id, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    folder.mkdir()
    backend.save(str(folder / "tokenizer.json"))
    markers = re.findall(r"<[|｜][\w▁]+[|｜]?>|<\w+\|>|<(?:start|end)_of_\w+>", template)
    return save_tokenizer(folder, folder, template, markers, markers, "<bos>", adds_bos=True)
