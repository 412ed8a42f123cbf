"""`baton report`: a self-contained HTML page on one or more runs."""
