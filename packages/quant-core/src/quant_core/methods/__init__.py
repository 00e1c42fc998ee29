"""From a weight and its statistics to a packed weight. No models and no files."""
