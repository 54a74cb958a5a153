"""Work on many sessions at once. One bad session never stops a job; it has its line in the report."""
