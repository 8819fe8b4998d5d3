"""GeCo's counter: from exemplars to boxes and masks."""
