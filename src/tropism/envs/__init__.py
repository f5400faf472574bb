"""What an environment is to Tropism: the batch interface, a task's recipe, pixel preprocessing and `check`."""
