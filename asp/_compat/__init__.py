"""The private APIs of other libraries, and the paths that old pickles name. Private."""
