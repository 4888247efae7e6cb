"""What crosses the job folder, between the studio and a worker."""
