"""Compiled arithmetic over rows. Nothing here validates, allocates or decides when to stop."""
