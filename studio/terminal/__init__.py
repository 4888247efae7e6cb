"""What the commands do and print. `cli.py` declares them."""
