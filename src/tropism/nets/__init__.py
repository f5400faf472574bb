"""The parts of a policy: normaliser, encoder, core and head."""
