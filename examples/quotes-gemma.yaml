# Columns mapped with templates, trained in 4 bits. The model is gated: accept its licence and set HF_TOKEN.
model: google/gemma-3-4b-it
dataset: Abirate/english_quotes
prompt: "Give me a quote about: {tags}"
answer: "{quote} - {author}"
method: qlora
