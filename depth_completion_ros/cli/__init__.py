"""The `depth-completion` command line: one module or subpackage for each subcommand."""
