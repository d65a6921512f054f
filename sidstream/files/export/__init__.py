"""Export of a version's SIDs for trainers and decoders."""
