"""What every task is made of: the `Task` interface, rows and cells, and running one on a table."""
