"""Data sources, the data order, decoding and the loader. No module here uses an accelerator."""
