"""The counters, which chain the stages of a model on any back end."""
