# Reason about maths: Qwen2.5 1.5B, GRPO
# OpenAI's GSM8K (MIT), rewarded for the right number alone. Needs a GPU.
model: Qwen/Qwen2.5-1.5B-Instruct
dataset: openai/gsm8k
dataset_config: main
system: Solve the problem step by step. End with the final answer.
# With rewards for a layout as well, a small model learns to write the layout and leave out its working.
rewards: [correct_number]
# Many answers to each question, so that most questions get a right one to learn from.
num_generations: 16
batch_size: 256
temperature: 0.8
max_completion_length: 256
schedule: cosine
warmup: 0.1
max_steps: 200
