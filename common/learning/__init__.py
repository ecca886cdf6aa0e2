"""Any module as rows of one tensor, and how those rows train and are scored."""
