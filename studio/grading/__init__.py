"""What an answer is worth: measures, rewards, users' functions, and the sandbox for a model's code."""
