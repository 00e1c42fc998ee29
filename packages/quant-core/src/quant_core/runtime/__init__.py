"""Quantized layers, the choice of backend and the strict loader."""
