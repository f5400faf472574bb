"""What PPO and A2C share: a critic, advantage estimates, and the gradient of their loss by two paths."""
