"""The field's words, each with the one explanation that pages show on hover or focus."""

from markupsafe import Markup

TERMS = {
    "95% interval": "Where the true difference probably lies. If it spans 0, the change could be luck.",
    "adapter": "The small file of weights that LoRA trains. It is loaded on top of the base model.",
    "answer length": "How many tokens the model writes in an answer, on average.",
    "checkpoint": "A copy of the training so far, from which a run can resume or be exported.",
    "full": "Full tuning changes every weight of the model. It takes the most memory.",
    "gguf": "The single-file format that llama.cpp, Ollama and LM Studio run.",
    "gradient norm": "The size of each step's correction. Large spikes suggest too high a learning rate.",
    "held-out loss": "The loss on rows that the model never trains on. If it rises while the training loss "
    "falls, the model is memorising.",
    "held-out rows": "Rows that are kept out of training, to test the model on what it has not seen.",
    "learning rate": "How far each step moves the weights. It warms up, and then follows the schedule.",
    "lora": "LoRA leaves the model as it is, and trains a small adapter beside it.",
    "loss": "How surprised the model is by the expected text. It falls as the model learns.",
    "perplexity": "Among how many tokens the model is, in effect, guessing. 1 is certainty.",
    "precision": "Of the rows that were given this label, the share for which it was right.",
    "qlora": "LoRA on a model that is held in 4 bits. It takes the least memory, and is a little slower.",
    "quantisation": "Storing weights in fewer bits. The file is smaller, and a little less exact.",
    "recall": "Of the rows that should have had this label, the share that were given it.",
    "reward": "The score that the reward functions give an answer. Training raises it.",
    "step": "One update of the weights, from one batch of examples.",
    "tokens": "The word pieces that a model reads and writes. One is about three quarters of a word.",
    "tokens/s": "Tokens trained on in a second. A token is about three quarters of a word.",
    "verdict": "The tuned model against its base, on held-out rows that neither has trained on.",
    "vram": "The GPU's own memory.",
}


def term(text: str) -> Markup:
    """The text, explained if it is one of the terms."""
    key = text.lower()
    if meaning := TERMS.get(key) or TERMS.get(key.removesuffix("s")):
        return Markup('<span class="term" tabindex="0" aria-description="{}">{}</span>').format(meaning, text)
    return Markup("{}").format(text)
