# Sort support tickets
# Routes each message to a team. A few minutes on a laptop's CPU.
model: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: sample:support-tickets
