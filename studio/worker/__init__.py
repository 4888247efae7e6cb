"""What runs inside a job's process. The only package that imports torch."""
