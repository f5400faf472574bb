"""`auto`, with no settings but a budget: beside the tuned RL Zoo, and beside learners that are chosen by hand."""
