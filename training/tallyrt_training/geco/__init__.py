"""GeCo (Pelhan, Lukežič, Zavrtanik and Kristan, NeurIPS 2024), with one network component in each module."""
