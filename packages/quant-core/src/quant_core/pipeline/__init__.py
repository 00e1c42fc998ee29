"""The passes of a run: plan, solve and publish."""
