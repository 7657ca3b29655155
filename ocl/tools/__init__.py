"""The commands that describe a run without training it: plan, bench and preview."""
