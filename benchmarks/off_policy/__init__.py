"""The off-policy learners on other people's tasks."""
