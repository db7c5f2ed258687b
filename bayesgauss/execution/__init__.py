"""Run functions over rows: eagerly on NumPy, in compiled chunks, or on a JAX device."""
