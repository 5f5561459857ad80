"""The algorithms. They see data only through ``fastgd.data``, and never the user's arguments."""
