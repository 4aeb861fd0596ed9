"""The estimators, in the style of scikit-learn."""
