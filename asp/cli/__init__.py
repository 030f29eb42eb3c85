"""The `asp` command. Its options are public, and these modules private."""
