# Multiply matrices fast: gpt-oss-20b, GRPO
# The model writes pure Python, which is checked and timed in a sandbox. Needs a large GPU.
model: openai/gpt-oss-20b
dataset: sample:matrix-product
rewards: [matrix_product]
lora_rank: 4
learning_rate: 5.0e-5
num_generations: 4
batch_size: 8
max_completion_length: 1024
holdout: 0.25
max_steps: 600
