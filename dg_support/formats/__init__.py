"""Parsers of label files. None opens an image."""
