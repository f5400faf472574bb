"""Default settings on tasks that other people wrote, beside Stable-Baselines3's."""
