"""The scheduler, the context a job sees, pacing, retries, the budget and the run folder."""
