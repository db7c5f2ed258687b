"""The scikit-learn classifiers: validation, labels, column names and fitted state."""
