"""Files, in a folder or an S3 bucket that the API and every worker can reach."""
