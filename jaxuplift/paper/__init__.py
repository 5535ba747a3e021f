"""The paper's labels, weights, moments and saddle point."""
