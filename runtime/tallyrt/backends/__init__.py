"""The back ends, each of which runs one stage of a bundle. A new one is listed in `registry`."""
