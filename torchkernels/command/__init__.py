"""The `torchkernels` command. Its modules need the `command` extra, and nothing else in the package imports them."""
