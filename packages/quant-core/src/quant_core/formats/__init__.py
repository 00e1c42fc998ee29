"""What is stored: tensors, configs and one slow, obvious torch decoder per format."""
