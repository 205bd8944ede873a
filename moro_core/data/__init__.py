"""Files to records to examples to token samples, and the order of the samples. Internal."""
