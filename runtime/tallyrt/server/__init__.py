"""The HTTP server and its page. All but `limits` needs the `serve` extra."""
