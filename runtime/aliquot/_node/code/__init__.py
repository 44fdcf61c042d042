"""Getting a job's code and packages to the node that runs it."""
