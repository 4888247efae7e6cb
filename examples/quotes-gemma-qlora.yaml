# Quotes by topic: Gemma 3 4B, QLoRA
# Columns mapped with templates, trained in 4 bits. The model is gated: accept its licence on the Hub.
model: google/gemma-3-4b-it
dataset: Abirate/english_quotes
prompt: "Give me a quote about: {tags}"
answer: "{quote} - {author}"
method: qlora
