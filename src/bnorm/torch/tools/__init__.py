"""The tools: `compare`, `report`, `diagnose`, `recalibrate`, `fold` and `from_layer`."""
