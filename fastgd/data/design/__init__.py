"""Tables as they were read, with text, categories and gaps, and the map from those to terms."""
