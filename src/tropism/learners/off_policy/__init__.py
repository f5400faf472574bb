"""What off-policy learners share: the loop around the replay, and action-value networks."""
