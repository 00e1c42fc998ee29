"""The code that knows transformers: files, names, blocks, linears and experts."""
