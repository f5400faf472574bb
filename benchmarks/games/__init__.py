"""Mario and Pong, from pixels."""
