# Reason about maths: Qwen2.5 1.5B, GRPO
# OpenAI's GSM8K (MIT), rewarded for the right number and for the layout of the answer. Needs a GPU.
model: Qwen/Qwen2.5-1.5B-Instruct
dataset: openai/gsm8k
dataset_config: main
system: |-
  Work the problem out, then give the number alone. Use this layout:
  <reasoning>
  your working
  </reasoning>
  <answer>
  the number
  </answer>
rewards: [correct_number, integer_answer, strict_format, soft_format, xml_count]
num_generations: 8
batch_size: 64
max_completion_length: 256
schedule: cosine
warmup: 0.1
max_steps: 200
