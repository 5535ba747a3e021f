"""Array plumbing, which knows nothing of uplift."""
