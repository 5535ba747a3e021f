"""The stages of `fit`, and the nuisances that they lend to the paper's estimators."""
