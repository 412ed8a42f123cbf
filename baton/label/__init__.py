"""`baton label`: a web page on which human raters rank sampled completions."""
