"""Pages, figures and tables for runs, studies and analyses. Nothing here needs JAX."""
