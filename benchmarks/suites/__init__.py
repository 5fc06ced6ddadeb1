"""One module or folder for each family, and some for models. A suite has `run(bench)`."""
