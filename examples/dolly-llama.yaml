# Instruction tuning on a GPU. The model is gated: accept its licence on the Hub and set HF_TOKEN.
model: meta-llama/Meta-Llama-3-8B-Instruct
dataset: databricks/databricks-dolly-15k
batch_size: 16
epochs: 1
