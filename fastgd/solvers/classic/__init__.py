"""The three functions: each rule exactly as it is taught."""
