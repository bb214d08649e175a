"""A reader for each file format. Each gives plain arrays and settings."""
