"""Arrays, frames and CSR matrices in this process, read where they lie."""
