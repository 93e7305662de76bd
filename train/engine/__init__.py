"""What trains a model: its devices, the step and the loop."""
