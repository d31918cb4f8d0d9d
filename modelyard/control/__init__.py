"""The rules of a submission's life cycle: intake, actions, promotion, retirement, reconciling and cleanup."""
