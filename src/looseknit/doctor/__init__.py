"""Whether a job could run on these machines, and if not, why."""
