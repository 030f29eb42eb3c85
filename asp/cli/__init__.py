"""The `asp` command: argument parsing and printing.

The command's options are public, and these modules are private. options.py declares the options,
and main.py calls `run(options)` in the module that is named after the subcommand.
"""
