"""Batches: a supervisor that keeps the books, and a worker process that touches the pixels."""
