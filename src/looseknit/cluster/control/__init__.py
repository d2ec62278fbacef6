"""Who is in a job, and how its members come to agree on that."""
