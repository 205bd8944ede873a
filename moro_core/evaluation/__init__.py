"""A run's tuned model beside its base: measured on the same rows, or talked to. Internal."""
