"""Annotation files of every supported format, read into shapely geometry in level-0 pixels."""
