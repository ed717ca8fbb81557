"""Read the records of a `Table`, from the text of a CSV file or from columns in memory."""
