"""File input and output: table readers, the CSV writer and atomic writes."""
