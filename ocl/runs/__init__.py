"""The run folder, which holds a run's settings, metrics, checkpoints and ledger."""
