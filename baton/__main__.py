"""The entry point of Ray jobs: `python -m baton` runs the uploaded code, whereas `baton` runs the installed copy."""

from baton.cli import main

main()
