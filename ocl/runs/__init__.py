"""The run folder: its settings, metrics, checkpoints and ledger."""
