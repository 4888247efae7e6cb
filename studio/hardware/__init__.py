"""What this machine can train on, and how full it is."""
