"""What users measure about models: held-out comparisons and sensitivities."""
