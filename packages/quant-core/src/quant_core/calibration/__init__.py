"""From users' data to token rows, and from activations to statistics."""
