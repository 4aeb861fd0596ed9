"""Rules from eigenvalues to gains, distributions and scores: NumPy and SciPy only."""
