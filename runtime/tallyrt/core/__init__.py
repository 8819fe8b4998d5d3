"""The data types and the geometry that every other package shares."""
