"""Images in datasets: reading and storing them, and the tokens that each family of models gives one."""
