"""`looseknit status`: how a job's workers and links are doing now."""
