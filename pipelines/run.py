"""The entry script for `ray job submit`. Its arguments are those of the `prefixscore` command."""

from prefixscore._cli.app import main

main()
