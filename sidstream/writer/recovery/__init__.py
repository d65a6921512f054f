"""Recovery after Redis or storage has lost writes. `repair.py` has the entry points."""
