"""`baton report`: a run, or several, on one page that needs no network."""
