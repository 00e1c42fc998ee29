"""The `quant` command."""
