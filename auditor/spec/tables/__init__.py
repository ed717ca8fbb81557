"""The steps of reading a CSV file, for `spec.table`."""
