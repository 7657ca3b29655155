"""Pages, figures and tables, from what a run's or a study's folder holds. Nothing here needs JAX."""
