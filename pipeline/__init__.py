"""The library that stages are built from. It knows no stage by name, and never imports Ray."""
