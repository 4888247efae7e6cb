"""An engine turns a step's rows into gradients. Start at `interface.py`."""
