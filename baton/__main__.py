"""How a cluster starts the code that was shipped to it, where `baton` would be whatever is installed there."""

from baton.cli import main

main()
