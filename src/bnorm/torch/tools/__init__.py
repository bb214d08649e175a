"""What users call on a whole model: `compare`, `report`, `fold`, `recalibrate` and `from_layer`."""
