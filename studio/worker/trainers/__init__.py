"""TRL's trainer for each task, with our engines inside."""
