"""What users pass in, validated and encoded: tables, labels, weights, priors and limits."""
