# Follow instructions: Llama 3 8B
# One pass over Databricks' Dolly (CC BY-SA 3.0). The model is gated: accept its licence on the Hub.
model: meta-llama/Meta-Llama-3-8B-Instruct
dataset: databricks/databricks-dolly-15k
batch_size: 16
epochs: 1
