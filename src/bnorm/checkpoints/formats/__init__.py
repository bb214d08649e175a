"""File formats, read and written as plain arrays and settings."""
