"""Every private API of another library that asp uses, and the module paths that old pickles name.

Each private API sits behind one small function, with a test that fails if the library changes it.
"""
