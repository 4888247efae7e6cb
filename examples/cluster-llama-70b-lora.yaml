# On a cluster: Llama 3 70B, LoRA
# Dolly through Slurm, sharded over nodes of 8 GPUs. The model is gated: accept its licence on the Hub.
model: meta-llama/Meta-Llama-3-70B-Instruct
dataset: databricks/databricks-dolly-15k
method: lora
precision: bf16
parallelism: fsdp
processes: 8
epochs: 1
# Left empty, batch_size is two rows for each GPU, on any number of nodes.
cluster:
  target: slurm
  nodes: 4
  card: mi300x
