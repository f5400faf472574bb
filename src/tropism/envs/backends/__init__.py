"""What steps a batch of environments. Each backend is a class that fits `envs.batch.Batch`."""
