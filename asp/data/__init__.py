"""Reads users' data files into samples, and only as far as they are needed.

`source.DataSource` is the entry point. It works in three steps:

1. records.py streams the records of a file, a folder or a hub data set. A record is a line of
   text, a table's row or a JSON object.
2. samples.py flattens each record into named fields, and fields.py chooses which fields to read.
3. samples.py turns the chosen fields into samples: texts, conversations, images and so on.

tokenizing.py and media.py then turn samples into token ids, pixels and waveforms.
"""
