"""Batches and replay buffers over a store."""
