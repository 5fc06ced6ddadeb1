"""One module per family of operators, each with `run(bench)`."""
