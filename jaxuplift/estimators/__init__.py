"""The ways to fit an uplift model: knows moments and nuisance fits."""
