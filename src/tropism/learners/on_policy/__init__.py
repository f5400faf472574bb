"""What PPO and A2C share. Begin with `actor_critic.py`."""
