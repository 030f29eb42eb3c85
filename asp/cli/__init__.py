"""The `asp` command: argument parsing and printing.

The command's options are a public interface, but the modules in this package are not. options.py
declares the options, and main.py calls `run(options)` in the module that is named after the
subcommand.
"""
