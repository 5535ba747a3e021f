"""Residuals, the policy gap and density ratios: knows rows and bases."""
