"""What a GRPO run is rewarded for: built-in functions, the user's own, and tasks that run a model's code."""
