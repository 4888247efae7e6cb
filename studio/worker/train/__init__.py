"""TRL's trainer for each task, with our engines inside, and what follows it step by step."""
