"""The model that a run has trained, found and opened again to be exported, evaluated or talked to. Internal."""
