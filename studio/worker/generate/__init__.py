"""Writing tokens: for GRPO, verdicts and the playground."""
