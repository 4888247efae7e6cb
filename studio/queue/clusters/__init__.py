"""Training through Slurm or Kubernetes. Start at `attendant.py`."""
