# Follow instructions: Gemma 3 4B, full tuning
# One pass over Databricks' Dolly (CC BY-SA 3.0). The model is gated: accept its licence on the Hub.
model: google/gemma-3-4b-it
dataset: databricks/databricks-dolly-15k
method: full
batch_size: 16
epochs: 1
