"""Post-processing of noisy values. It decides accuracy, and never privacy."""
