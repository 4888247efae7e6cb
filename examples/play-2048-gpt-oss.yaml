# Play 2048: gpt-oss-20b, GRPO
# The model writes a strategy in Python, which is scored by playing it in a sandbox. Needs a large GPU.
model: openai/gpt-oss-20b
dataset: sample:play-2048
rewards: [play_2048]
lora_rank: 4
learning_rate: 5.0e-5
num_generations: 4
batch_size: 8
max_completion_length: 1024
holdout: 0.25
max_steps: 600
