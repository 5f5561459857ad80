"""The methods of descent. Each keeps its own state, and asks for gradients through a ``Target``."""
