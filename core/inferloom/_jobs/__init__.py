"""The jobs: each turns a caller's input into a task, and output rows into its result."""
