"""Model folders on disk: their components and side files, and safe ways to replace them."""
