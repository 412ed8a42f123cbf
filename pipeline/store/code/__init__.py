"""A user's code as a project: a Python file, the modules that it imports, and the files that they read.

`analysis` and `project` find what the source shows. `files` ties that to its content, for the fingerprint. `loading`
runs the code, and `tracing` sees what else it opens.
"""
