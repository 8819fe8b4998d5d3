"""`make bench`: every back end against three baselines, as a table, JSON and a chart."""
